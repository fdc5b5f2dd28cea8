"""The runtime library of an artefact: memory, threads, errors and the C interface, as routines."""
