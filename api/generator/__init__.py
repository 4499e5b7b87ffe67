"""Writes the stubs, decoders and tables of each shim from NVIDIA's headers and the annotations in api/."""
