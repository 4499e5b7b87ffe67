#!/bin/sh
# Outboard's nvidia-smi, which `outboard run` puts first on the PATH: it runs the server's.
exec "${0%nvidia-smi}../../../bin/outboard" nvidia-smi "$@"
