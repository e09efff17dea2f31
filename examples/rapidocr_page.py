"""RapidOCR, unedited, reads a page on blockdnn.

    pip install rapidocr
    python examples/rapidocr_page.py [IMAGE] [--onnxruntime]

Without an image it renders a page of its own. With --onnxruntime it runs on ONNX Runtime, for comparison.
"""

import argparse
import time

from PIL import Image, ImageDraw, ImageFont

import blockdnn.onnx

LINES = (
    "Invoice 2041, due on 17 March",
    "Twelve crates of oranges at 8.50 each",
    "The quick brown fox jumps over the lazy dog",
    "Delivery to the north gate before noon",
    "Total: 102.00",
)


def rendered_page() -> Image.Image:
    page = Image.new("RGB", (900, 500), "white")
    ImageDraw.Draw(page).multiline_text((50, 60), "\n".join(LINES), "black", ImageFont.load_default(34), spacing=44)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?")
    parser.add_argument("--onnxruntime", action="store_true")
    arguments = parser.parse_args()

    if not arguments.onnxruntime:
        blockdnn.onnx.install(fallback=False)  # before anything imports onnxruntime
    from rapidocr import RapidOCR

    read, page = RapidOCR(params={"Global.log_level": "error"}), arguments.image or rendered_page()
    for attempt in ("first", "second"):
        start = time.perf_counter()
        result = read(page)
        print(f"{attempt} reading: {time.perf_counter() - start:.2f} s")
    print(*result.txts or ["(no text found)"], sep="\n")


if __name__ == "__main__":
    main()
