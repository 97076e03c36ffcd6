"""Loads a plugin as Python packages do: into copies of ggml whose symbols are not global."""

import argparse
import ctypes
import os


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugin")
    parser.add_argument(
        "ggml", nargs="*", help="each copy's libggml.so; with none, the plugin is called directly"
    )
    arguments = parser.parse_args()

    if not arguments.ggml:
        init = ctypes.CDLL(arguments.plugin, os.RTLD_LOCAL).ggml_backend_init
        init.restype = ctypes.c_void_p
        print("loaded" if init() else "declined")
    for path in arguments.ggml:
        ggml = ctypes.CDLL(path, os.RTLD_LOCAL)
        ggml.ggml_backend_load.restype = ctypes.c_void_p
        ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
        ggml.ggml_backend_load(os.fsencode(arguments.plugin))
        print("loaded" if ggml.ggml_backend_dev_by_name(b"GYRE_CPU") else "declined")


if __name__ == "__main__":
    main()
