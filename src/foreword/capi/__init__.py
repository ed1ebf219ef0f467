"""The C library. `build` compiles the shim in `shim/`, whose calls come through `bridge` to `calls`."""
