"""The cache of libraries: what makes an entry the same, and what can go wrong with the folder."""

import errno
import hashlib
import importlib.util
import os
import shutil
import zipfile
import zipimport
from unittest import mock

import numpy as np
import pytest

import ircomp
from ircomp import host
from ircomp.cache import folder, libraries
from ircomp.cache.libraries import Inputs
from ircomp.host import ARCH

TEXT = """
func.func @main(%x: f32) -> f32 {{
  %w = arith.constant {} : f32
  %y = arith.addf %x, %w : f32
  return %y : f32
}}"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IRCOMP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.ir").write_text(TEXT.format(1.0))
    return tmp_path / "m.ir"


def is_compiled(model, adds=1, **options):
    source = mock.Mock(return_value=model)
    assert Inputs([model]).compiled(source, 1, **options)["main"](np.float32(2)) == 2 + adds
    return source.called


def test_the_contents_the_options_the_compiler_and_the_cpu_are_the_key(cache, model, monkeypatch):
    assert is_compiled(model)
    assert not is_compiled(shutil.copy(model, model.with_name("copy.ir")))
    assert is_compiled(model, variant="other")
    assert is_compiled(model, seed=1)
    model.write_text(TEXT.format(5.0))
    assert is_compiled(model, adds=5)
    monkeypatch.setattr(folder, "compiler_version", lambda: "another")
    assert is_compiled(model, adds=5)
    monkeypatch.setattr(libraries, "_host", lambda: ["another"])
    assert is_compiled(model, adds=5)


def test_macos_is_asked_for_its_cpu(monkeypatch):
    def sysctlbyname(name, buffer, *_):
        buffer.value = {b"machdep.cpu.brand_string": b"Apple M2"}[name]

    monkeypatch.setattr(host, "SYSTEM", "macos")
    monkeypatch.setattr(host, "c_library", lambda: mock.Mock(sysctlbyname=sysctlbyname))
    assert libraries._host.__wrapped__() == [ARCH, "Apple M2"]


def test_compilers_in_zip_files_are_told_apart(tmp_path):
    def version(text):
        with zipfile.ZipFile(path := tmp_path / "ircomp.zip", "w") as archive:
            archive.writestr("zipped/__init__.py", text)
            archive.write(folder.__file__, "zipped/cache/folder.py")
        importer = zipimport.zipimporter(str(path / "zipped" / "cache"))
        importer.invalidate_caches()
        module = importlib.util.module_from_spec(spec := importer.find_spec("folder"))
        spec.loader.exec_module(module)
        return module.compiler_version()

    assert version("# old") != version("# new")


def test_a_named_target_serves_every_cpu(cache, model, monkeypatch):
    monkeypatch.setenv("IRCOMP_TARGET", "x86-64" if ARCH == "x86_64" else "armv8-a")
    assert is_compiled(model)
    monkeypatch.setattr(libraries, "_host", lambda: ["another"])
    assert not is_compiled(model)


def test_a_large_file_is_hashed_once(cache, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(1 << 20))
    with mock.patch("hashlib.file_digest", wraps=hashlib.file_digest) as hashing:
        assert [Inputs([path]).remembered("q", lambda n=n: n) for n in (1, 2)] == [1, 1]
        assert hashing.call_count == 1
        before = path.stat()
        path.write_bytes(b"\1" * (1 << 20))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert Inputs([path]).remembered("q", lambda: 3) == 3


def test_nothing_is_kept_of_a_file_that_changed_meanwhile(cache, model):
    inputs = Inputs([model])
    model.write_text(TEXT.format(5.0))
    inputs.compiled(lambda: model)
    model.write_text(TEXT.format(1.0))
    assert is_compiled(model)


def test_a_damaged_entry_is_replaced(cache, model):
    is_compiled(model)
    assert Inputs([model]).remembered("q", lambda: 12) == 12
    for entry in cache.iterdir():
        damaged = entry.read_bytes()[:-1]
        entry.unlink()
        entry.write_bytes(damaged)
    assert [is_compiled(model), is_compiled(model)] == [True, False]
    assert Inputs([model]).remembered("q", lambda: 12) == 12


def test_a_folder_that_is_unusable_or_full_only_costs_time(cache, model, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("ircomp.backend.formats.weights_file.reserve", side_effect=full):
        assert is_compiled(model)
    assert not list(cache.iterdir())
    monkeypatch.setenv("IRCOMP_CACHE", str(model / "cache"))
    assert is_compiled(model)


def test_a_fault_of_the_source_leaves_nothing(cache, model):
    model.write_text("func.func")
    with pytest.raises(ircomp.Error, match=r"m\.ir"):
        is_compiled(model)
    assert not list(cache.iterdir())


def test_the_newest_library_stays_even_if_it_is_too_large(cache, model, monkeypatch):
    monkeypatch.setenv("IRCOMP_CACHE_GIB", "0")
    assert [is_compiled(model, variant=n) for n in (1, 2, 2)] == [True, True, False]
    assert len(list(cache.iterdir())) == 1


def test_copies_of_a_large_file_leave_a_bounded_number_of_notes(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_NOTES", 2)
    for name in "abcd":
        (tmp_path / name).write_bytes(bytes(1 << 20))
        Inputs([tmp_path / name])
    assert len(list(cache.iterdir())) == 2
