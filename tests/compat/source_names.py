"""Finds the names of torch that a source file patches or reads privately, without running it."""

import ast
import re

PATCHERS = {"wrap", "replace", "wrap_builtin", "wrap_tensor_method"}
_NOT_TORCH = {
    *("beta", "permutation"),  # Patched in NumPy.
    *("_asdict", "_current_frames", "_fields", "_getframe", "_replace"),  # Python's own.
    *("__getitem__", "set_use_kernels", "step"),  # Patched in Triton, Transformers and the script's optimizers.
    *("save_file", "serialize_file"),  # Patched in safetensors.
    *("run", "do_bench", "check_disk_cache", "CudaUtils", "is_active"),  # Patched in Triton.
    *("get_cuda_specs", "lib", "load", "get_kernel", "load_and_register_attn_kernel"),  # In other kernels' libraries.
    *("_name", "_flags_", "_restype_"),  # In ctypes.
    "_cudnn_convolution",  # A word in an error message.
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


class SourceNames:
    def __init__(self, text):
        self._nodes = list(ast.walk(ast.parse(text)))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._imports = dict(self._find_imports())
        for node in self._all(ast.Assign | ast.AnnAssign):
            if isinstance(node.value, ast.Attribute) and (name := self._resolve(node.value)):
                self._imports[ast.unparse(getattr(node, "target", None) or node.targets[0])] = name
        # Whole dotted names; and single words, where the source does not show their owner.
        self.dotted, self.words = set(self._find_guarded()), set()
        # Every word in its strings, where a table may name what a loop patches.
        self.quoted = set()
        # The attributes that it sets. Most are its own.
        self.stored = {node.attr for node in self._all(ast.Attribute) if isinstance(node.ctx, ast.Store)}
        if any(name.partition(".")[0] == "torch" for name in self._imports.values()):
            self._find_patches()
            self._find_private_reads()

    def _all(self, kind):
        return (node for node in self._nodes if isinstance(node, kind))

    def _find_imports(self):
        for node in self._all(ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, ".".join(filter(None, [getattr(node, "module", ""), alias.name]))

    def _find_guarded(self):
        """The write guard's tables have rows of a module and a name."""
        for row in self._all(ast.Tuple):
            match row.elts:
                case [ast.Constant(str(module)), ast.Constant(str(name)), _, *_] if re.fullmatch(
                    r"torch(\.\w+)*", module
                ):
                    yield f"{module}.{name}"

    def _resolve(self, node):
        """The dotted name of an expression that starts at an import, or None."""
        if isinstance(node, ast.Attribute):
            return (owner := self._resolve(node.value)) and f"{owner}.{node.attr}"
        return self._imports.get(node.id) if isinstance(node, ast.Name) else None

    def _strings_in(self, node):
        """The words that an expression can stand for, through loops and constants."""
        if isinstance(node, ast.Constant):
            return node.value.split() if isinstance(node.value, str) else []
        if isinstance(node, ast.Name):
            scope = node
            while scope := self._parents.get(scope):
                if isinstance(scope, ast.For) and node.id in re.findall(r"\w+", ast.unparse(scope.target)):
                    return self._strings_in(scope.iter)
            parts = [found.value for found in self._all(ast.Assign) if ast.unparse(found.targets[0]) == node.id]
        elif isinstance(node, ast.Call):
            parts = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        else:
            parts = getattr(node, "keys", None) or getattr(node, "elts", [])
        return [word for part in parts for word in self._strings_in(part)]

    def _find_patches(self):
        for call in self._all(ast.Call):
            patcher = (self._resolve(call.func) or "").split(".")
            if patcher[0] != "dpdoctor" or patcher[-1] not in PATCHERS:
                continue
            is_method = patcher[-1] == "wrap_tensor_method"
            owner = "torch.Tensor" if is_method else self._resolve(call.args[0])
            names = self._strings_in(call.args[0 if is_method else 1])
            if owner is None:
                self.words.update(set(names) - _NOT_TORCH)
            elif owner.partition(".")[0] == "torch":
                self.dotted.update(f"{owner}.{name}" for name in names)

    def _find_private_reads(self):
        attributes = list(self._all(ast.Attribute))
        own = self.stored | {node.name for node in self._all(ast.FunctionDef)} | _NOT_TORCH
        outermost = [node for node in attributes if not isinstance(self._parents[node], ast.Attribute)]
        for name in filter(None, [*self._imports.values(), *map(self._resolve, outermost)]):
            if name.startswith("torch.") and any(map(is_private, name.split("."))):
                self.dotted.add(name)
        for node in attributes:
            if is_private(node.attr) and not self._resolve(node) and ast.unparse(node.value) != "self":
                self.words |= {node.attr} - own
        for node in self._all(ast.Constant):
            if isinstance(node.value, str) and not isinstance(self._parents[node], ast.Expr):
                self.quoted.update(set(re.findall(r"\w+", node.value)) - own)
        self.words.update(filter(is_private, self.quoted))
