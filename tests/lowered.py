"""Reading the StableHLO that a program lowers to."""

from jaxlib.mlir import ir


def operations(operation):
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from operations(inner)


def host_waits(traced, platform="cuda"):
    """The loops and branches whose condition is data."""
    module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    return [
        x.name
        for x in operations(module.operation)
        if (x.name == "stablehlo.while" and not counts_its_turns(x))
        or (x.name in ("stablehlo.case", "stablehlo.if") and has_a_choice(x))
    ]


def has_a_choice(branch):
    return len(branch.regions) > 1 and not is_constant(branch.operands[0])


def is_constant(value):
    """Whether it is made of constants alone, so that the compiler works it out."""
    return made_by(value) is not None and all(map(is_constant, value.owner.operands))


def counts_its_turns(loop):
    """Whether it compares a counter with a constant, and adds a constant to it at each turn."""
    condition, body = (region.blocks[0] for region in loop.regions)
    counter = combined_with_constant(results(condition)[0], "stablehlo.compare")
    if counter is None or counter not in list(condition.arguments):
        return False
    index = list(condition.arguments).index(counter)
    added_to = combined_with_constant(results(body)[index], "stablehlo.add")
    return added_to is not None and added_to == body.arguments[index]


def results(block):
    return list(block.operations)[-1].operands


def combined_with_constant(value, name):
    if made_by(value) == name and made_by(value.owner.operands[1]) == "stablehlo.constant":
        return value.owner.operands[0]
    return None


def made_by(value):
    return None if isinstance(value.owner, ir.Block) else value.owner.name
