"""Run the snippets of the README and the manual, and check their commands and links.

Each Python block runs by itself, offline, in a temporary folder. A name that it uses without defining, such
as ``model``, comes from the fixture of that name below. To skip a block, put ``<!-- not run: why -->`` above
it.
"""

import ast
import builtins
import importlib.util
import re
import shlex
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import accelerate
import lightning
import pytest
import tokenizers
import torch
import transformers
import typer.main
from markdown_it import MarkdownIt

import stabilizer
from stabilizer.cli.app import app
from tests.models import Tiny, batches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its blocks quote the files in tests/extending, which have tests of their own.
QUOTING_PAGE = ROOT / "docs" / "extending.md"
# The packages that a snippet may use without importing them.
PACKAGES = {"lightning": lightning, "stabilizer": stabilizer, "torch": torch, "transformers": transformers}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
# The folders that a snippet may read, and the fixture that writes each.
FOLDERS = {HUB_MODEL: "local_hub_model", "lightning_logs": "lightning_logs"}
TOKENS = 40  # head labels need at least 32


@cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inline_tokens(page):
    return [child for token in parse(page) for child in token.children or ()]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


# Python snippets


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int  # of the opening fence, counted from 1
    code: str

    @property
    def uses_hugging_face(self):
        return re.search(r"transformers?\.|tokenizer|\*\*batch", self.code) is not None

    def undefined_names(self):
        """Find the names that the code reads, and neither assigns nor imports."""
        read, defined = set(), set(dir(builtins))
        for node in ast.walk(ast.parse(self.code)):
            if isinstance(node, ast.Name):
                (read if isinstance(node.ctx, ast.Load) else defined).add(node.id)
            elif isinstance(node, ast.alias):
                defined.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.arg):
                defined.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
        return sorted(read - defined)


def python_snippets():
    for page in PAGES:
        tokens = parse(page)
        for previous, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "fence" and token.info == "python" and page != QUOTING_PAGE:
                snippet = Snippet(page, token.map[0] + 1, token.content)
                excuse = previous and re.match(r"<!-- not run: (.+) -->", previous.content)
                marks = [pytest.mark.skip(reason=excuse[1])] if excuse else []
                yield pytest.param(snippet, id=f"{name_of(page)}:{snippet.line}", marks=marks)


@pytest.mark.usefixtures("offline_folder")
@pytest.mark.parametrize("snippet", list(python_snippets()))
def test_the_snippet_runs(snippet, request):
    for folder, fixture in FOLDERS.items():
        if folder in snippet.code:
            request.getfixturevalue(fixture)
    names = {name: PACKAGES.get(name) or request.getfixturevalue(name) for name in snippet.undefined_names()}

    # The blank lines make a traceback point to the line of the page.
    exec(compile("\n" * snippet.line + snippet.code, str(snippet.page), "exec"), names)

    if "configure_optimizers" in names:  # a method, which nothing in the snippet calls
        names["configure_optimizers"](request.getfixturevalue("module"))


@pytest.fixture
def offline_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The snippet used the network."))


# Stand-ins for the names that snippets assume


def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=16, n_layer=3, n_head=2, bos_token_id=None, eos_token_id=None
    )
    return transformers.GPT2LMHeadModel(config)


class OneEpochModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Tiny()

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_epoch_end(self):
        self.trainer.should_stop = True  # the snippets set no length


@pytest.fixture
def build_model(snippet):
    if snippet.uses_hugging_face:
        return tiny_gpt2
    return lambda: Tiny(width=128)  # heads of size 64, as in the snippet on RoPE


@pytest.fixture
def model(build_model):
    return build_model()


@pytest.fixture
def module():
    return OneEpochModule()


@pytest.fixture
def optimizer(model):
    return torch.optim.AdamW(model.parameters())


@pytest.fixture
def muon(model):
    return torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2])


@pytest.fixture
def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.ndim != 2])


@pytest.fixture
def loader():
    return torch.utils.data.DataLoader(batches(2, length=TOKENS), batch_size=None)


@pytest.fixture
def batch(loader):
    return next(iter(loader))


@pytest.fixture(name="batches")
def keyword_batches(batch):
    return [{"input_ids": batch, "labels": batch}]


@pytest.fixture
def data(batch):
    return [{"input_ids": row, "labels": row} for row in batch]


@pytest.fixture
def args():
    return transformers.TrainingArguments("output", max_steps=2, save_steps=1, use_cpu=True, report_to="none")


@pytest.fixture
def accelerator(model, optimizer):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    return accelerator


@pytest.fixture
def path(snippet, request):
    """Write a checkpoint in the format of the loop that the snippet resumes."""
    given = request.getfixturevalue
    if "lightning." in snippet.code:
        trainer = lightning.Trainer(callbacks=[stabilizer.EntropyCallback(on_collapse="stop")])
        trainer.fit(given("module"), given("loader"))
        return trainer.checkpoint_callback.best_model_path
    if snippet.uses_hugging_face:
        callbacks = [stabilizer.EntropyTrainerCallback(on_collapse="stop")]
        transformers.Trainer(
            tiny_gpt2(), given("args"), train_dataset=given("data"), callbacks=callbacks
        ).train()
        return "output/checkpoint-1"

    options = {"optimizer": given("optimizer"), "on_collapse": "stop", "snapshot_dir": "checkpoints"}
    if "accelerator." in snippet.code:
        first_run = accelerate.Accelerator(cpu=True)
        first_run.prepare(given("model"), given("optimizer"))
        monitor = stabilizer.AttentionMonitor(given("model"), save_checkpoint=first_run.save_state, **options)
        first_run.register_for_checkpointing(monitor)
    else:
        monitor = stabilizer.AttentionMonitor(given("model"), **options)
    monitor.start(0)
    monitor.close(failed=True)  # keeps the checkpoint
    (checkpoint,) = Path("checkpoints").iterdir()
    return checkpoint


@pytest.fixture
def q():
    return torch.randn(2, 4, 8, 16)


@pytest.fixture
def k(q):
    return torch.randn_like(q)


@pytest.fixture
def v(q):
    return torch.randn_like(q)


@pytest.fixture
def attention_mask():
    """A tokenizer's mask, [batch, tokens]."""
    return torch.ones(2, 8, dtype=torch.long)


@pytest.fixture
def mask(attention_mask):
    return attention_mask.bool()[:, None, None]


@pytest.fixture
def my_kernel():
    return torch.nn.functional.scaled_dot_product_attention


@pytest.fixture
def wandb():
    return mock.Mock()


@pytest.fixture
def text():
    return "Room 1 has 2 chairs. " * 10


@pytest.fixture
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "Room": 1, "has": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.fixture
def local_hub_model(tokenizer):
    """Save a tiny model under the Hub name that the snippet loads. A local folder takes precedence."""
    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(HUB_MODEL)


@pytest.fixture
def lightning_logs(module, loader):
    lightning.Trainer(callbacks=[stabilizer.EntropyCallback()]).fit(module, loader)


# Commands


def command_lines(page):
    """Yield the words of each command, and whether it is in a shell block and so must be complete."""
    for token in parse(page):
        if token.type == "fence" and token.info == "sh":
            for line in token.content.replace("\\\n", " ").splitlines():
                yield shlex.split(line.partition("||")[0], comments=True), True
    for token in inline_tokens(page):
        if token.type == "code_inline" and token.content.startswith(("stabilizer ", "make ")):
            yield shlex.split(token.content), False


def parse_stabilizer_command(arguments, *, complete):
    """Raise unless the real command accepts these arguments. Nothing is run."""
    command = typer.main.get_command(app)
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if complete:
        command.make_context(command.name, arguments)
    else:  # prose may leave out required arguments and values
        known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in arguments if word.startswith("--")} <= known


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_exist_and_parse(page):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    for words, complete in command_lines(page):
        match words:
            case ["stabilizer", *arguments]:
                parse_stabilizer_command(arguments, complete=complete)
            case ["make", target, *_]:
                assert f"\n{target}:" in makefile, words
            case ["python", "-m", module_name, *_]:
                assert importlib.util.find_spec(module_name), words


# Links


def anchors(page):
    """Find the anchors that GitHub gives to a page's headings."""
    tokens = parse(page)
    headings = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Yield the file and the anchor of each link and image that points into the repository."""
    for token in inline_tokens(page):
        if token.type in ("link_open", "image"):
            url = urlsplit(token.attrGet("href") or token.attrGet("src"))
            if not url.scheme:
                yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {target for target, _ in relative_links(readme)}
