"""Converting TorchScript files that hold FBGEMM's own table module.

Such a file holds the module's code, and objects of two C++ classes for its cache, which the stable
ABI cannot define. The conversion keeps all tensors, gives the module a lookup on oprack's ops, and
puts empty classes in the place of those two.
"""

import os
import re
import shutil
import zipfile
from typing import IO

_THEIR_CLASSES, _OUR_CLASSES = "__torch__.torch.classes.fbgemm", "__torch__.oprack_cache_state"
_CACHE_STATE = "".join(
    f"""class {name}:
  def __getstate__(self: {_OUR_CLASSES}.{name}) -> {state}:
    return {empty}
  def __setstate__(self: {_OUR_CLASSES}.{name}, state: {state}) -> NoneType:
    return None
"""
    for name, state, empty in [
        ("AtomicCounter", "str", '"0"'),
        ("TensorQueue", "Dict[str, Tensor]", "annotate(Dict[str, Tensor], {})"),
    ]
)
_LOOKUP = """\
    device = ops.prim.device(self.D_offsets)
    ids = torch.clone(torch.to(indices, device))
    bags = torch.to(offsets, device)
    factors = annotate(Optional[Tensor], None)
    if per_sample_weights is not None:
      factors = torch.to(per_sample_weights, device)
    if torch.numel(self.index_remapping_hash_table) > 0:
      ops.prim.RaiseException("oprack has no hashed index_remapping; save the array form")
    mode, count = self.bounds_check_mode_int, self.bounds_check_warning
    if torch.numel(self.index_remappings_array) > 0:
      ops.oprack.bounds_check_indices(self.original_rows_per_table, ids, bags, mode, count)
      ids = ops.oprack.pruned_array_lookup(
        ids, bags, self.index_remappings_array, self.index_remappings_array_offsets)
    else:
      ops.oprack.bounds_check_indices(self.rows_per_table, ids, bags, mode, count)
    return ops.oprack.int_nbit_split_embedding_codegen_lookup_function(
      self.weights_host if self.host_size > 0 else self.weights_dev, self.weights_uvm,
      self.weights_placements, self.weights_offsets, self.weights_tys, self.D_offsets, self.total_D,
      self.max_int2_D, self.max_int4_D, self.max_int8_D, self.max_float16_D, self.max_float32_D,
      ids, bags, self.pooling_mode, factors, self.output_dtype, None, None, self.row_alignment,
      self.max_float8_D)
"""
_REFUSAL = """\
    ops.prim.RaiseException("this method of FBGEMM's table module does not run on oprack")
    return uninitialized({})
"""
# A method's name, its result's type and its body.
_METHOD = re.compile(r"^  def (\w+)\([^>]*\) -> (.*):\n((?:    .*\n)+)", re.MULTILINE)


def _converted_class(code: str) -> str:
    state = re.findall(rf"^  (\w+) : {re.escape(_THEIR_CLASSES)}\.(\w+)", code, re.MULTILINE)
    for _, kind in state:
        if f"class {kind}:" not in _CACHE_STATE:
            raise NotImplementedError(f"convert_torchscript: oprack has no fbgemm.{kind}")
    needs_fbgemm = ["ops.fbgemm.", *(f"self.{name}" for name, _ in state)]

    def convert(method: re.Match[str]) -> str:
        name, result, body = method.groups()
        if name == "_forward_impl":
            return method[0].removesuffix(body) + _LOOKUP
        if name != "forward" and any(text in body for text in needs_fbgemm):
            return method[0].removesuffix(body) + _REFUSAL.format(result)
        return method[0]

    if state and "def _forward_impl(" not in code:
        raise NotImplementedError(
            "convert_torchscript: the file's table module is of an unknown kind"
        )
    code = _METHOD.sub(convert, code) if state else code
    return code.replace(_THEIR_CLASSES, _OUR_CLASSES).replace("ops.fbgemm.", "ops.oprack.")


def convert_torchscript(
    source: str | os.PathLike[str] | IO[bytes], destination: str | os.PathLike[str] | IO[bytes]
) -> None:
    """Rewrite a TorchScript file that was saved on FBGEMM, so that it needs only oprack's wheels.

    The destination must be another file. The table modules in it keep their forward and their views
    of the tables. Their methods for the cache raise.
    """
    paths = [file for file in (source, destination) if isinstance(file, (str, os.PathLike))]
    if len(paths) == 2 and os.path.exists(paths[1]) and os.path.samefile(*paths):
        raise ValueError("convert_torchscript: the destination is the source itself")
    with zipfile.ZipFile(source) as old:
        names = [name for name in old.namelist() if not name.endswith(".debug_pkl")]
        top = names[0].partition("/")[0]
        code = {f"{top}/code/{_OUR_CLASSES.replace('.', '/')}.py": _CACHE_STATE}
        for name in names:
            if name.startswith(f"{top}/code/"):
                classes = re.split(r"^(?=class )", old.read(name).decode(), flags=re.MULTILINE)
                code[name] = "".join(map(_converted_class, classes))
        with zipfile.ZipFile(destination, "w") as new:
            for name, text in code.items():
                new.writestr(name, text)
            for name in names:
                if name.endswith(".pkl") and name.count("/") == 1:
                    theirs, ours = (
                        f"c{each}\n".encode() for each in (_THEIR_CLASSES, _OUR_CLASSES)
                    )
                    new.writestr(name, old.read(name).replace(theirs, ours))
                elif name not in code:
                    with old.open(name) as reader, new.open(name, "w", force_zip64=True) as writer:
                        shutil.copyfileobj(reader, writer)
