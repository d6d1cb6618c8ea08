import jax

# Compiling is most of the suite's time, and the programs under test are tiny.
jax.config.update("jax_disable_most_optimizations", True)
