#include "routines/choice.h"

template class ctmc::AnyRoutine<ctmc::Lanes<double>>;
