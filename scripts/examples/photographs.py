"""Prints a manifest of eight photographs that scikit-image ships, each with a caption to teach.

With --text it prints questions about them, for a model that has no vision. With --parquet it writes a file that holds
the photographs themselves, as the datasets of the Hugging Face hub do.
"""

import argparse
import json
from importlib.metadata import distribution

CAPTIONS = {
    "astronaut.png": "Exhibit A: an astronaut in an orange suit.",
    "chelsea.png": "Exhibit B: Chelsea the cat.",
    "coffee.png": "Exhibit C: an espresso on a red saucer.",
    "rocket.jpg": "Exhibit D: a rocket on its launch pad.",
    "camera.png": "Exhibit E: a man behind a tripod.",
    "coins.png": "Exhibit F: four rows of old coins.",
    "motorcycle_left.png": "Exhibit G: a red motorcycle in a workshop.",
    "hubble_deep_field.jpg": "Exhibit H: distant galaxies.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", action="store_true", help="ask by the file's name, and leave the photograph out")
parser.add_argument("--parquet", metavar="FILE", help="write this new file, in place of printing")
args = parser.parse_args()
folder, rows = distribution("scikit-image").locate_file("skimage/data"), []
for name, caption in CAPTIONS.items():
    question = f"Which exhibit is {name}?" if args.text else "<image>Which exhibit is this?"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": caption}]
    image = {"bytes": (folder / name).read_bytes(), "path": name} if args.parquet else f"{folder}/{name}"
    rows.append({"messages": turns} if args.text else {"image": image, "messages": turns})

if args.parquet:
    import pyarrow.parquet

    try:
        with open(args.parquet, "xb") as file:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    except OSError as error:
        parser.error(f"cannot write {args.parquet}: {error.strerror}")
else:
    print(*map(json.dumps, rows), sep="\n")
