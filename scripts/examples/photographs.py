"""Prints a manifest of eight photographs that scikit-image ships, each with a caption to teach.

With --text it prints questions about them, for a model that has no vision.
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
text_only = parser.parse_args().text
folder = distribution("scikit-image").locate_file("skimage/data")
for name, caption in CAPTIONS.items():
    question = f"Which exhibit is {name}?" if text_only else "<image>Which exhibit is this?"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": caption}]
    print(json.dumps({"messages": turns} if text_only else {"image": f"{folder}/{name}", "messages": turns}))
