#include "routines/choice.h"

template class ctmc::AnyRoutine<ctmc::Wide<ctmc::Lanes<double>>>;
