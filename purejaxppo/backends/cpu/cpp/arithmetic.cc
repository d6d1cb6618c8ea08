// Compiled once for each instruction set, whose name is INSTRUCTION_SET.
#include "arithmetic.h"

#include "adam.h"
#include "tower.h"

namespace purejaxppo {

const InstructionSet INSTRUCTION_SET{forward, backward, adam};

}  // namespace purejaxppo
