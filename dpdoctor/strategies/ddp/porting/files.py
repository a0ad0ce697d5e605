"""Leaves writing files and logging to rank 0, and has the other ranks wait for what they read."""

from __future__ import annotations

import re

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import with_keyword
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name, walk
from dpdoctor.record.porting import Stack
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.script import Script, loads_samples, outwards
from dpdoctor.strategies.ddp.porting.wrappers import moves_to_host

# Calls that write, by their full names and by the names of methods. The run shows others, on the lines that ran.
_WRITERS = re.compile(
    r"numpy\.save(z|z_compressed|txt)?|shutil\.(copy\w*|move|rmtree)|os\.(remove|unlink|rename|replace|symlink|fsync)"
    r"|torch\.(jit\.save|onnx\.export)|safetensors\..*save_\w+|joblib\.dump|wandb\.save|.*\.savemat"
)
_WRITING_METHODS = "savefig|save_image|imwrite|imsave|to_csv|to_pickle|to_excel|save_pretrained|write_text|write_bytes"
_LOGGERS = re.compile(r".*\.SummaryWriter|tensorboard_logger\.(Logger|configure|log_value)|mlflow\.\w+")
_HARMLESS = {
    "format",
    "join",
    "str",
    "int",
    "array",
    "asarray",
    "astype",
    "fromarray",
    "cpu",
    "detach",
    "numpy",
    "fileno",
}
_EXISTS = re.compile(r"\b(exists|isfile|isdir|is_file|is_dir)\(")


class Writes:
    def __init__(self, script: Script, decisions: Decisions, saves_together: bool) -> None:
        self._script, self._decisions, self._saves_together = script, decisions, saves_together
        # The statements whose writes are taken care of.
        self._handled: set[cst.CSTNode] = set()
        # All code under an `if` that fills a cache. Every rank may run it, in turn.
        self._in_caches: set[cst.CSTNode] = set()
        self._saves_wrapper = False

    def port(self) -> None:
        script = self._script
        self._downloads_and_caches()
        pattern = rf"save|shutil|os\.|open\(|dump|onnx|Writer|logg|mlflow|wandb|mkdir|tqdm|trange|{_WRITING_METHODS}"
        for source in script.sources_with(pattern):
            for call in source.calls:
                if not loads_samples(source, call) and call not in self._in_caches:
                    self._port_call(source, call)
        self._port_loads()
        for use in script.facts.files:
            source, statement = script.at(use.stack[0])
            if use.kind == "read-back":
                self._wait_before(source, statement, use.stack)
            elif self._handled.isdisjoint(line for _, line in script.along(use.stack)):
                self._port_unknown(source, statement, use.before_training)

    def _downloads_and_caches(self) -> None:
        script = self._script
        for source in script.sources_with(r"\bdownload *="):
            for call in source.calls:
                asked = keyword(call, "download")
                if asked and last_name(asked.value) != "False" and not _is_in_class(source, call):
                    self._main_first(source, statement := source.statement_of(call))
                    self._handled.add(statement)
        for use in script.facts.files:
            for source, statement in script.along(use.stack) if use.before_training and use.kind == "write" else ():
                for outer in outwards(source, statement):
                    is_test = isinstance(outer, cst.If) and _EXISTS.search(source.code(outer.test))
                    if is_test and not re.search("state_dict|rmtree|DataParallel", source.code(outer)):
                        # Rank 0 fills the cache, and the others then find it.
                        self._main_first(source, outer)
                        self._in_caches.update(walk(outer, cst.CSTNode))  # type: ignore[type-abstract]
                        self._handled.add(statement)

    def _main_first(self, source: Source, statement: cst.CSTNode) -> None:
        self._script.put_under(source, statement, f"with {self._script.helper('main_first')}()")

    def _port_call(self, source: Source, call: cst.Call) -> None:
        script, name = self._script, last_name(call)
        full = source.imported_name(call.func) or source.code(call.func)
        if full == "torch.save":
            self._save_no_ddp(source, call)
            script.change(source, call.func, script.helper("save"))
            if self._saves_together:
                self._decisions.keep_together(source, call)
        elif full in ("os.mkdir", "os.makedirs") or (name == "mkdir" and keyword(call, "parents")):
            self._make_folder(source, call, full)
        elif path := _path_written(source, call, full):
            script.pass_through(source, path.value, "main_path")
        elif full == "wandb.init":
            given = keyword(call, "mode")
            mode = f"{source.code(given.value) if given else None} if {script.helper('is_main')}() else "
            mode += script.edit(source).literal("disabled")
            script.change(source, call, lambda new: with_keyword(new, "mode", mode))
        elif _LOGGERS.fullmatch(full):
            script.pass_through(source, call.func, "on_main")
        elif _WRITERS.fullmatch(full) or re.fullmatch(_WRITING_METHODS, name) or _saves_image(source, call):
            self._on_main(source, call)
        else:
            is_bar = re.fullmatch(r"tqdm\.(\w+\.)?(tqdm|trange)", full) and not keyword(call, "disable")
            if is_bar and not any(arg.star for arg in call.args) and not re.search(r"\.n\b", source.module.code):
                quiet = f"not {script.helper('is_main')}()"
                script.change(source, call, lambda new: with_keyword(new, "disable", quiet))
            return
        self._handled.add(source.statement_of(call))

    def _save_no_ddp(self, source: Source, call: cst.Call) -> None:
        """Keep DDP itself out of a checkpoint, which would then load only inside a process group."""
        script = self._script
        built = (statement for use in script.facts.wrappers for _, statement in script.along(use.stack[:2]))
        wrappers = {last_name(found.target) for statement in built for found in walk(statement, cst.AssignTarget)}
        saved = [call.args[0].value] if call.args else []
        for assignment in walk(source.body_of(call), cst.Assign):
            if saved and isinstance(saved[0], cst.Name) and last_name(assignment.targets[0].target) == saved[0].value:
                saved += [assignment.value] * isinstance(assignment.value, cst.Dict)
        parts = [part for v in saved for part in ([e.value for e in v.elements] if isinstance(v, cst.Dict) else [v])]
        for part in parts:
            if isinstance(part, cst.Name | cst.Attribute) and last_name(part) in wrappers:
                script.pass_through(source, part, "to_save")
                self._saves_wrapper = True

    def _make_folder(self, source: Source, call: cst.Call, full: str) -> None:
        script = self._script
        if keyword(call, "exist_ok"):
            return None
        for other in walk(source.body_of(call), cst.If):
            test = source.code(other.test)
            fails = any(walk(other, cst.Raise)) or re.search(r"\b(exit|input|rmtree)\(", source.code(other))
            # Only the rank that met the error gets to a handler.
            is_for_all = not any(isinstance(found, cst.ExceptHandler) for found in source.around_in_body(other))
            if fails and is_for_all and _EXISTS.search(test) and call.args and source.code(call.args[0].value) in test:
                # The others might find the folder that rank 0 has just made.
                script.pass_through(source, other.test, "agree")
                self._agree_in_callers(source, call)
                return self._on_main(source, call)
        branch = next((found for found in source.around_in_body(call) if isinstance(found, cst.If)), None)
        if branch is None or not _EXISTS.search(source.code(branch.test)) or len(call.args) > 1:
            return self._on_main(source, call)
        if full == "os.mkdir":
            script.change(source, call.func, f"{script.edit(source).library('os')}.makedirs")
        return script.change(source, call, lambda new: with_keyword(new, "exist_ok", "True"))

    def _agree_in_callers(self, source: Source, node: cst.CSTNode) -> None:
        """Have all ranks call the node's function, or none, where that depends on whether a folder exists."""
        function = source.body_of(node)
        for other, call in self._script.calls(function.name.value) if isinstance(function, cst.FunctionDef) else ():
            for branch in other.around_in_body(call):
                if isinstance(branch, cst.If) and _EXISTS.search(other.code(branch.test)):
                    self._script.pass_through(other, branch.test, "agree")

    def _on_main(self, source: Source, call: cst.Call) -> None:
        script, statement = self._script, source.statement_of(call)
        # What the call reads, only rank 0 reads.
        script.once("waits", statement)
        stands_alone = isinstance(source.parent(call), cst.Expr) and source.parent(source.parent(call)) is statement
        # An argument may call the model, which every rank must.
        is_harmless = all(last_name(inner) in _HARMLESS for inner in walk(call, cst.Call) if inner is not call)
        is_harmless &= not any(source.holds(call, move) for _, move in moves_to_host(script))
        if stands_alone and is_harmless and isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1:
            return script.put_under(source, statement, f"if {script.helper('is_main')}()")
        return script.pass_through(source, call.func, "on_main")

    def _port_unknown(self, source: Source, statement: cst.BaseStatement, before_training: bool) -> None:
        """Deal with a line that wrote through a library's function."""
        line = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
        if isinstance(line, cst.Expr) and isinstance(line.value, cst.Call):
            self._on_main(source, line.value)
        elif line is not None and before_training:
            self._main_first(source, statement)
        else:
            raise NoPatch(f"{source.where(statement)} writes a file, and the port cannot leave that line to rank 0.")
        self._handled.add(statement)

    def _port_loads(self) -> None:
        script = self._script
        for source, call in script.calls("load"):
            if source.imported_name(call.func) != "torch.load" or call in self._in_caches:
                continue
            body = source.body_of(call)
            is_checkpoint = "state_dict" in source.code(body) or re.search("ckpt|checkpoint", source.code(call))
            if self._saves_wrapper and (target := flow.partner(source, call)) and not loads_samples(source, call):
                is_checkpoint = True
                if re.search(rf"\b{re.escape(source.code(target))}(\[|\.train\()|optim", source.code(body)):
                    script.doubts.append(
                        f"If {source.where(call)} loads a whole model to train it on, wrap its `.module` in DDP there."
                    )
            if is_checkpoint and not loads_samples(source, call):
                script.change(source, call.func, script.helper("load"))
                self._decisions.keep_together(source, call)
                script.once("waits", source.statement_of(call))

    def _wait_before(self, source: Source, statement: cst.BaseStatement, stack: Stack) -> None:
        if statement not in self._in_caches and self._script.once("waits", statement):
            self._script.insert(source, statement, f"{self._script.helper('barrier')}()")
            self._decisions.keep_together(source, statement, stack)


def _path_written(source: Source, call: cst.Call, full: str) -> cst.Arg | None:
    """Return the path that the call opens for writing."""
    if full in ("builtins.open", "codecs.open", "io.open", "gzip.open"):
        mode = keyword(call, "mode", 1)
        texts = walk(mode.value, cst.SimpleString) if mode else ()
        writes = any(set("wax") & set(str(text.evaluated_value)) for text in texts)
        return keyword(call, "file", 0) if writes else None
    if re.fullmatch(r"logging\.(handlers\.)?\w*FileHandler", full):
        return keyword(call, "filename", 0)
    return keyword(call, "filename") if full == "logging.basicConfig" else None


def _saves_image(source: Source, call: cst.Call) -> bool:
    return last_name(call) == "save" and bool(re.search(r"\.(png|jpe?g|gif)\b|fromarray", source.code(call)))


def _is_in_class(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the node is in a data set's class, which passes on its caller's choice."""
    owner = next((found for found in source.around(node) if isinstance(found, cst.ClassDef)), None)
    return owner is not None and (
        "__getitem__" in source.code(owner) or "super(" in source.code(source.statement_of(node))
    )
