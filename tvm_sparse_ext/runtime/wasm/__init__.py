"""The JavaScript loader of a wasm artefact, and a way to call one from Python through Node."""
