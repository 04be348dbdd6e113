"""Write docs/api.md and docs/api/ from the signatures and docstrings of the names in `rope_kernels.__all__`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rope_kernels as rk

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `python -m tools.api_reference` from the docstrings. -->"
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples):\n", re.MULTILINE)
QUOTED_NAME = re.compile(r"`(\w+(?:\.\w+)?)`")

INDEX = """# API reference

These names, imported from `rope_kernels`, are the public API, with `rope_kernels.__version__` and the integrations for
[transformers](transformers.md), [vLLM](vllm.md) and [SGLang](sglang.md). The other modules are not.
Examples assume `import torch` and `import rope_kernels as rk`."""

OP = """`T` is the number of tokens. The guide has the rules for [tensors](../guide.md#tensors) and for a cache's
[slots](../guide.md#the-paged-cache-and-slots). [`Forward`](Forward.md) has `prepare` and all else that ops share."""

ACTIVATIONS = """Each takes `x` of shape `[..., 2 * width]` if it is gated, else `[..., width]`, in BF16, FP16 or FP32.
It returns `out` of shape `[..., width]`, which is a new tensor unless one is given. With `up`, a gated one takes g as
`x` and u as `up`, each `[..., width]`. Formulas, options and errors are those of
[`ActivationForward`](ActivationForward.md), and an odd last axis of a gated `x` is a `ValueError`.

Each also takes `quantize`, `scales_out`, `scale` and `counts`, for [quantized outputs](../quantization.md). With a
format it returns the codes and their scales, and with `counts` it is masked."""

# Modules whose names get a page with this title and introduction. Other names share a page with those of their folder.
TOPICS = {
    "ops.activation.function": ("One-call activations", ACTIVATIONS),
    "quantization": ("Formats", "[Quantized outputs](../quantization.md) has their arithmetic and layouts."),
    "tables.scalings": ("Scalings", "Each is a `scaling` for [`Frequencies`](Frequencies.md)."),
}


def find(name: str) -> Any:
    """The public object with a name such as `RoPEForward.execute`, or None."""
    public, _, member = name.partition(".")
    value = getattr(rk, public) if public in rk.__all__ else None
    return getattr(value, member, None) if member else value


def is_op(name: str) -> bool:
    return inspect.isclass(find(name)) and issubclass(find(name), rk.Forward)


def names_by_page() -> dict[str, list[str]]:
    """Each page's title and names. Ops come first, and a page with no topic is called after its first name."""
    groups: dict[str, list[str]] = {}
    for name in sorted(rk.__all__, key=lambda name: (not is_op(name), name)):
        module = find(name).__module__.removeprefix("rope_kernels.")
        folder = ".".join(module.split(".")[: 2 if module.startswith("ops.") else 1])
        groups.setdefault(next(filter(module.startswith, TOPICS), folder), []).append(name)
    return {TOPICS[key][0] if key in TOPICS else names[0]: names for key, names in groups.items()}


def file_name(title: str) -> str:
    return f"{title.replace(' ', '-')}.md"


def sections(name: str) -> dict[str, str]:
    """A docstring's sections by heading. The description is under the empty one."""
    description, *rest = SECTION.split(inspect.getdoc(find(name)) or "")
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": description.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries(section: str) -> dict[str, str]:
    lines = re.sub(r"\n +", " ", section).splitlines()
    return {key: text for key, _, text in (line.partition(": ") for line in lines)}


def meaning(name: str, argument: str) -> str:
    """An argument's text. Where the docstring only points to another one, that one's text stands in its place."""
    parts = sections(name)
    if text := entries(parts.get("Args", "")).get(argument):
        pointer = re.match(rf"(?:See|As in) {QUOTED_NAME.pattern}\.", text)
        borrowed = pointer and find(pointer[1]) and meaning(pointer[1], argument)
        return borrowed + text[pointer.end() :] if pointer and borrowed else text
    source = re.search(rf"(?:options|arguments)[^.]* are those of {QUOTED_NAME.pattern}", " ".join(parts[""].split()))
    return meaning(source[1], argument) if source and find(source[1]) else ""


def parameters(name: str) -> list[inspect.Parameter]:
    """Without `self`, and without annotations, whose text differs between versions of Python."""
    listed = inspect.signature(find(name)).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name != "self"]


def arguments(name: str) -> dict[str, str]:
    """In the signature's order. The docstring's own keep theirs among them, since a "Likewise" depends on it."""
    keys = [str(each).partition("=")[0] for each in parameters(name)]
    own = [key for key in entries(sections(name).get("Args", "")) if key in keys]
    in_order = iter(own)
    ordered = [next(in_order) if key in own else key for key in keys]
    return {key: text for key in ordered if (text := meaning(name, key))}


def linked(text: str, page: str) -> str:
    """With each public name of another page as a link to it."""
    titles = {name: title for title, names in names_by_page().items() for name in names if title != page}

    def link(match: re.Match[str]) -> str:
        title = titles.get(match[1].partition(".")[0])
        return f"[{match[0]}]({file_name(title)}#{match[1].replace('.', '').lower()})" if title else match[0]

    return QUOTED_NAME.sub(link, text)


def table(first: str, second: str, rows: dict[str, str]) -> str:
    lines = ["| `{}` | {} |".format(key, text.replace("|", r"\|")) for key, text in rows.items()]
    return "\n".join([f"| {first} | {second} |", "|---|---|", *lines]) if rows else ""


def paragraphs(name: str, page: str) -> Iterator[str]:
    """A name's entry, and then those of its members."""
    value, parts = find(name), sections(name)
    if name != page:
        yield f"{'###' if '.' in name and not name.startswith(f'{page}.') else '##'} `{name}`"
    has_signature = callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
    if has_signature and not inspect.isabstract(value):
        call = f"{name}{inspect.Signature(parameters(name))}"
        yield "```text\n{}\n```".format(textwrap.fill(call, 100, subsequent_indent="    "))
    prose = [
        parts[""],
        table("Argument", "Meaning", arguments(name)) if has_signature else "",
        table("Attribute", "Meaning", entries(parts.get("Attributes", ""))),
        f"**Returns:** {parts['Returns']}" if "Returns" in parts else "",
        table("Raises", "When", entries(parts.get("Raises", ""))),
    ]
    yield from (linked(text, page) for text in prose if text)
    if "Examples" in parts:
        yield f"```text\n{parts['Examples']}\n```"
    for member, definition in vars(value).items() if inspect.isclass(value) else ():
        if not member.startswith("_") and hasattr(definition, "__get__") and definition.__doc__:
            yield from paragraphs(f"{name}.{member}", page)


def documents() -> dict[Path, str]:
    pages, introductions = {}, dict(TOPICS.values())
    index = ["| Page | Names |", "|---|---|"]
    for title, names in names_by_page().items():
        index.append(f"| [{title}](api/{file_name(title)}) | {', '.join(f'`{name}`' for name in names)} |")
        introduction = OP if is_op(title) and title != "Forward" else introductions.get(title, "")
        body = [paragraph for name in names for paragraph in paragraphs(name, title)]
        pages[DOCS / "api" / file_name(title)] = [f"# {title}", introduction, *body]
    pages[DOCS / "api.md"] = [INDEX, "\n".join(index)]
    return {path: "{}\n{}\n".format(NOTICE, "\n\n".join(filter(None, parts))) for path, parts in pages.items()}


def main() -> None:
    written = documents()
    (DOCS / "api").mkdir(exist_ok=True)
    for stale in set((DOCS / "api").glob("*.md")) - set(written):
        stale.unlink()
    for path, text in written.items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
