"""Links, quoted messages and the API reference agree with the repository."""

import ast
import re
from pathlib import Path

import reidzoo

ROOT = Path(__file__).parents[2]
MARKDOWN_FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/**/*.md")]


def read_prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.M | re.S)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    broken_links = []
    for path in MARKDOWN_FILES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(path)):
            target_path = path.parent / (target or path.name)
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append(f"{path.name}: {target}#{anchor}")
    assert broken_links == []


def test_files_named_in_manual_and_source_exist():
    sources = [path for name in ("reidzoo", "benchmarks", "configs") for path in (ROOT / name).rglob("*.py")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in [*sources, *ROOT.glob("docs/*.md")])
    paths = re.findall(r"(?<![\w/])((?:docs|tests|benchmarks)/[\w/-]+\.(?:md|py|yaml))", text)
    paths += [f"reidzoo/{path}" for path in re.findall(r"`((?:datasets|loading|models|evaluation)/\w+\.py)`", text)]
    assert paths
    assert [path for path in paths if not (ROOT / path).is_file()] == []


def test_api_reference_lists_every_exported_name():
    text = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/api/*.md"))
    assert set(reidzoo.__all__) - set(re.findall(r"^::: reidzoo\.(\w+)$", text, re.M)) == set()


def test_troubleshooting_quotes_existing_messages():
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "reidzoo").rglob("*.py")]
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    source_text = "\n".join(value for value in constants if isinstance(value, str))
    messages = re.findall(r"^\*\*`(.+)`\*\*$", read_prose(ROOT / "docs/troubleshooting.md"), re.M)
    fragments = [fragment.strip() for message in messages for fragment in message.split("…")]
    assert fragments
    assert [fragment for fragment in fragments if fragment not in source_text] == []
