"""The executor for CPUs: a C++ kernel behind `jax.ffi`."""
