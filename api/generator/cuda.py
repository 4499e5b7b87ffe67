"""Generates the driver shim's code: python -m generator.cuda COMPILER CUDA_INCLUDE CUPTI_INCLUDE OUTPUT_FOLDER"""

import sys
from pathlib import Path

from . import (
    annotations,
    cuda_client,
    cuda_entries,
    cuda_model,
    cuda_routes,
    cuda_server,
    cuda_tables,
    cuda_wrappers,
    cupti,
    output,
)
from .annotations import AnnotationError

FILES = {
    "calls.h": cuda_tables.header,
    "calls.c": cuda_tables.source,
    "client_procedures.c": cuda_tables.procedures,
    "client_calls.h": cuda_client.header,
    "client_calls.c": cuda_client.encoders,
    "client_functions.c": cuda_client.functions,
    "client_routes.h": cuda_routes.header,
    "client_routes.c": cuda_routes.source,
    "server_calls.h": cuda_server.header,
    "server_calls.c": cuda_server.decoders,
}


def main() -> None:
    compiler, cuda_include, cupti_include, folder = sys.argv[1:]
    root = Path(__file__).resolve().parents[2]
    try:
        api = cuda_model.load(compiler, root, cuda_include)
        for name, generate in FILES.items():
            output.write(Path(folder) / name, generate(api))
        traceable = cupti.driver_functions(Path(cupti_include))
        output.write(Path(folder) / "client_entries.c", cuda_entries.entries(api, traceable))
        output.write(Path(folder) / "cupti_names.h", cupti.names_header(Path(cupti_include)))
        for name, wrapper in annotations.read([root / "api/wrappers.api"]).items():
            output.write(Path(folder) / f"{name}_wrappers.h", cuda_wrappers.header(api, wrapper))
    except AnnotationError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
