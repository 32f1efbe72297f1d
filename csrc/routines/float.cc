#include "routines/choice.h"

template class ctmc::AnyRoutine<float>;
