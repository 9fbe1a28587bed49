"""Write the cases that the other commands take, each as a folder in OUTDIR.

kernels   MLIR text of single kernels at the sizes of real models, with NumPy's results
ops       ONNX graphs of a few ops that were reported as slow, with ONNX Runtime's results
zoo       architectures of transformers at their published widths, shortened, with random weights
models    pretrained models from the Hugging Face hub, as they are or exported to ONNX and MLIR
decoders  language models from the hub, for `race decode`; a NAME is OWNER/NAME
large     random weights of up to 16 GB, and long chains of ops, for `race compile`

Only `models` and `decoders` download anything. Without a NAME, all of a set are written.
"""

import importlib
from pathlib import Path

from common import parser_of

#: Each is a module here, with ``NAMES`` and ``write(name, folder, args)``.
SETS = ("kernels", "ops", "zoo", "models", "decoders", "large")


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("outdir", type=Path, metavar="OUTDIR")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seed", type=int, default=0, help="of kernels and ops")
    parser.add_argument("--small", action="store_true", help="small, awkward sizes for kernels")
    parser.add_argument("--layers", type=int, help="so many in a decoder or a large case")
    args = parser.parse_args()
    writer = importlib.import_module(f"cases.{args.set}")
    if args.set != "decoders" and not set(args.names) <= set(writer.NAMES):
        parser.error(f"the names in this set are {', '.join(writer.NAMES)}")
    for name in args.names or writer.NAMES:
        folder = args.outdir / Path(name).name
        folder.mkdir(parents=True, exist_ok=True)
        writer.write(name, folder, args)
        print(folder, flush=True)
