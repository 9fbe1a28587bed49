"""Run real AVX-512 machine code in the Bochs emulator: cases, and programs of the fuzzer.

All libraries are compiled first, and then called from C in one boot of Linux on an emulated
Sapphire Rapids. It needs any x86-64 kernel; Debian's isolinux, syslinux-common, xorriso, cpio and
busybox-static; and Bochs 3.0 with its BIOS, configured with `--with-nogui --enable-x86-64
--enable-avx --enable-evex`. It has faults of its own, which fail about one program in forty
unless its source is corrected:

- `assign_srcs` must clear bit 4 of `vvv` once a gather has used it.
- The memory operand of EVEX_VPINSRB must be `OP_Eb`, and that of EVEX_VDPBF16PS `OP_mVdq`.
- KSHIFTLW and KSHIFTRW must allow a count of 15.
"""

import argparse
import base64
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from other_cpus import caller_input, caller_program, caller_results

from cases import compare, find_cases
from ircomp.backend.library import write_library
from ircomp.pipeline import PASSES, generate, passes_until, run_passes
from ircomp.targets import Options, Target, parse_target
from ircomp.testing.campaign import random_trial
from ircomp.testing.reference import Reference
from run_on import cases_parser
from run_on.qemu import read_case

#: Copies its input to the port that Bochs prints, which is far faster than a serial line.
PRINTER = r"""
#include <stdio.h>
#include <sys/io.h>
int main(void) { ioperm(0xe9, 1, 1); for (int c; (c = getchar()) >= 0;) outb(c, 0xe9); }
"""
INIT = r"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /proc && mount -t proc proc /proc
for library in /cases/*.so; do
  name=${library%.so}
  /caller $library < $name.in > /output 2> /errors
  echo "@${name##*/} $?" > /status
  (cat /status; base64 /output; echo @; cat /errors; dmesg -c | grep caller; echo @end) | print
done
"""
#: When init ends, a triple fault ends Bochs. It has wrong sizes for compacted register state.
BOOT = """
default linux
label linux
kernel /k
append initrd=/i noxsaves clearcpuid=xsaves,xsavec,pku,fsrm cryptomgr.notests panic=-1 reboot=t
"""
MACHINE = """
romimage: file=$BXSHARE/BIOS-bochs-legacy
vgaromimage: file=$BXSHARE/VGABIOS-lgpl-latest.bin
megs: 2048
cpu: model=sapphire_rapids, ips=200000000, ignore_bad_msrs=1, reset_on_triple_fault=0
display_library: nogui
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
port_e9_hack: enabled=1
panic: action=fatal
log: bochs.log
"""


def wary_options(target: Target, precision: str = "f32") -> Options:
    return Options(target, precision=precision, poison_padding=True, guard_pages=True)


def fuzzed(seed: int, target: Target) -> tuple:
    """In a lower precision, what the pass that loses has made is the reference."""
    trial = random_trial(seed)
    small = "l1_bytes", "l2_bytes", "smallest_task", "tuning"
    target = replace(target, **{name: getattr(trial.target, name) for name in small})
    options = wary_options(target, trial.precision)
    early = [] if trial.precision == "f32" else passes_until("lower-precision")
    case = replace(trial.case, module=run_passes(trial.case.module, early, options))
    generated, _ = generate(case.module, options, passes=PASSES[len(early) :])

    def check(results: list[np.ndarray]) -> None:
        Reference(case).compare(tuple(results), f"in {trial.precision}")

    return f"seed {seed}", generated, [("main", [np.asarray(x) for x in case.arguments])], check


def programs(args: argparse.Namespace) -> Iterator[tuple]:
    """Each one's name, code, calls, and the check of its results."""
    target = replace(args.target, tune=args.tune)
    for seed in range(args.seeds[0], sum(args.seeds)):
        yield fuzzed(seed, target)
    for case in find_cases(args.paths):
        module, calls = read_case(case)
        yield case.name, generate(module, wary_options(target))[0], calls, partial(compare, case)


def boot(folder: Path, kernel: Path) -> str:
    """What the machine prints as it runs the libraries in ``folder/root/cases``."""
    root, disc = folder / "root", folder / "disc"
    run = partial(subprocess.run, check=True, capture_output=True, cwd=folder)
    libraries = [f"/lib/x86_64-linux-gnu/lib{x}" for x in ("c.so.6", "m.so.6", "pthread.so.0")]
    for path in ("/bin/busybox", "/lib64/ld-linux-x86-64.so.2", *libraries):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    for name, content in (("init", INIT.encode()), ("caller", caller_program("x86_64"))):
        (root / name).write_bytes(content)
        (root / name).chmod(0o700)
    run(["gcc", "-O2", "-xc", "-", "-o", "root/bin/print"], input=PRINTER.encode())
    disc.mkdir()
    for path in ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"):
        shutil.copy(path, disc)
    shutil.copy(kernel, disc / "k")
    (disc / "isolinux.cfg").write_text(BOOT)
    run("cd root && find . | cpio -o -H newc > ../disc/i", shell=True)
    bootable = "-b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table"
    run(f"xorriso -as mkisofs -o boot.iso {bootable} disc".split())
    (folder / "machine").write_text(MACHINE)
    done = run("bochs -q -f machine".split(), check=False, stdin=subprocess.DEVNULL)
    if b"@end" not in done.stdout:
        sys.exit(f"Bochs ran nothing:\n{done.stderr.decode()[-2000:]}")
    return done.stdout.decode(errors="replace")


def main() -> int:
    parser = cases_parser(__doc__, "*")
    parser.add_argument("--kernel", type=Path, required=True)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 0), metavar=("FIRST", "COUNT"))
    parser.add_argument("--target", type=parse_target, default="x86-64-v4+avx512vnni+avx512bf16")
    parser.add_argument("--tune", default="generic", help="LLVM's name of a CPU, such as znver4")
    args, built, passed = parser.parse_args(), [], 0
    with tempfile.TemporaryDirectory() as folder:
        cases = Path(folder, "root", "cases")
        cases.mkdir(parents=True)
        for number, (name, generated, calls, check) in enumerate(programs(args)):
            entries = generated.variants[0].entries
            write_library(generated, Path(folder, "out.so"))
            Path(folder, "out.so").rename(cases / f"{number}.so")
            (cases / f"{number}.in").write_bytes(caller_input(entries, calls))
            built.append((name, partial(caller_results, entries, calls), check))
        printed = boot(Path(folder), args.kernel)
    ran = {int(n): rest for n, *rest in re.findall(r"@(\d+) (\d+)\n([^@]*)@([^@]*)@end", printed)}
    for number, (name, parse, check) in enumerate(built):
        status, output, errors = ran.get(number, ("none", "", "it was not run"))
        try:
            assert status == "0", f"status {status}: {errors}"
            check(*parse(base64.b64decode(output)))
            passed += 1
        except AssertionError as error:
            print(f"FAIL {name}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{args.target.name}: {passed}/{len(built)}")
    return 0 if built and passed == len(built) else 1
