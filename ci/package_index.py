"""A static package index, as PEP 503 has it: a folder for each name, with its files and a page."""

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

from distributions import ROOT

INDEX = ROOT / os.environ.get("RELEASE_FOLDER", "dist/release")
PAGE = "index.html"


def _write_page(folder: Path, links: dict[str, str]) -> None:
    anchors = "".join(f'<a href="{link}">{text}</a><br>\n' for text, link in links.items())
    page = f"<!DOCTYPE html>\n<html><body>\n{anchors}</body></html>\n"
    (folder / PAGE).write_text(page, encoding="utf-8")


def write_index(top: Path) -> None:
    """List all that lies under `top`, so that earlier releases stay installable."""
    projects = sorted(folder for folder in top.iterdir() if folder.is_dir())
    for project in projects:
        files = sorted(file for file in project.iterdir() if file.name != PAGE)
        digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        _write_page(project, {name: f"{quote(name)}#sha256={sum}" for name, sum in digests.items()})
    _write_page(top, {project.name: f"{project.name}/" for project in projects})
