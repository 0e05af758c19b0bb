"""Opens a console in a browser, and finds a text among the answers of its first batch.

python -m scripts.check_console TEXT URL [KEY]
"""

import shutil
import sys

from benchmarks.browser import chromium


def main(text: str, url: str, key: str | None = None) -> None:
    with chromium(shutil.which("chromium") or sys.exit("Chromium is not installed")) as browser:
        (page := browser.new_page()).goto(url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            page.get_by_role("table", name="Batches").get_by_role("link").first.click()
        page.get_by_role("table", name="Rows").get_by_text(text).first.wait_for()


if __name__ == "__main__":
    main(*sys.argv[1:])
