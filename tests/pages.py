"""Pages in the `browser` fixture: opened, measured and printed. A page is Playwright's `Page`."""

import collections
import io
import unicodedata
from pathlib import Path

import pypdf

PAPER_WIDTHS = {"A4": 703, "Letter": 725}  # CSS pixels within the margins

# Each text that is meant to be read, and whether a box or the window cuts it off. Closed <details> count.
_TEXTS = """(canScroll) => {
  const closed = [...document.querySelectorAll("details:not([open])")], texts = [];
  closed.forEach((each) => (each.open = true));
  const isCut = (box, parent) => {
    for (; parent; parent = parent.parentElement) {
      const { overflowX } = getComputedStyle(parent), frame = parent.getBoundingClientRect();
      const clips = overflowX !== "visible" || !parent.parentElement;
      if (canScroll && overflowX === "auto" && parent.hasAttribute("tabindex")) box = frame;
      else if (clips && (box.left < frame.left - 1 || box.right > frame.right + 1)) return true;
    }
    return false;
  };
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  for (let node; (node = walker.nextNode()); ) {
    range.selectNode(node);
    const box = range.getBoundingClientRect();
    if (node.data.trim() && box.width) texts.push([node.data.trim(), isCut(box, node.parentElement)]);
  }
  closed.forEach((each) => (each.open = false));
  return texts;
}"""


def opened(browser, where, width=1200, scheme="light"):
    """A new tab at a file's path or an address. `scheme` is light or dark."""
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.goto(where.as_uri() if isinstance(where, Path) else where)
    return page


def clipped(page, widths=(360, 768)):
    """The texts that are cut off at any of these widths, with no way to scroll there by keyboard."""
    before, cut = page.viewport_size, []
    for width in widths:
        page.set_viewport_size(before | {"width": width})
        cut += [(width, text) for text, is_cut in page.evaluate(_TEXTS, True) if is_cut]
    page.set_viewport_size(before)
    return cut


def printed(page, paper="A4"):
    """The text of each sheet."""
    return [sheet.extract_text() for sheet in pypdf.PdfReader(io.BytesIO(page.pdf(format=paper))).pages]


def _squeezed(text):
    return "".join(unicodedata.normalize("NFKC", text).split())


def lost_in_print(page, papers=tuple(PAPER_WIDTHS)):
    """The texts that are cut off on any of these papers, or are in its PDF less often than on the page."""
    before, lost = page.viewport_size, []
    for paper in papers:
        content = _squeezed("".join(printed(page, paper)))
        page.set_viewport_size(before | {"width": PAPER_WIDTHS[paper]})
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        texts = page.evaluate(_TEXTS, False)
        page.evaluate("dispatchEvent(new Event('afterprint'))")
        page.emulate_media(media="null")
        counts = collections.Counter(_squeezed(text) for text, _ in texts)
        lost += [(paper, text) for text, is_cut in texts if is_cut]
        lost += [(paper, text) for text, count in counts.items() if content.count(text) < count]
    page.set_viewport_size(before)
    return lost
