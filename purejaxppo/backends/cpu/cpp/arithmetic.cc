// Compiled once for each instruction set, whose name is INSTRUCTION_SET.
#include "arithmetic.h"

#include "adam.h"
#include "muon.h"
#include "passes.h"

namespace purejaxppo {

const InstructionSet INSTRUCTION_SET{forward, backward, ppo_gradient, compress,
                                     add_up,  adam,     muon,         measure};

}  // namespace purejaxppo
