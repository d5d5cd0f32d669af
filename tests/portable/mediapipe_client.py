"""Run by MediaPipe's own Python: prints its answers for FILE... on the images in a folder."""

import json
import sys
from pathlib import Path

import mediapipe as mp
from mediapipe.tasks.python import BaseOptions, vision


def answers(path, images):
    base = BaseOptions(model_asset_path=path)
    if "embedding" in Path(path).name:
        with vision.ImageEmbedder.create_from_options(vision.ImageEmbedderOptions(base)) as task:
            return [task.embed(image).embeddings[0].embedding.tolist() for image in images]
    if "taught" in Path(path).name:
        options = vision.ImageClassifierOptions(base, max_results=1, category_denylist=["none"])
        with vision.ImageClassifier.create_from_options(options) as task:
            results = [task.classify(image).classifications for image in images]
        return [[x.categories[0].category_name, y.categories[0].score] for x, y in results]
    options = vision.ImageClassifierOptions(base, max_results=1)
    with vision.ImageClassifier.create_from_options(options) as task:
        best = [task.classify(image).classifications[0].categories[0] for image in images]
    return [[found.index, found.category_name, found.score] for found in best]


if __name__ == "__main__":
    folder, *paths = sys.argv[1:]
    images = [mp.Image.create_from_file(str(path)) for path in sorted(Path(folder).iterdir())]
    print(json.dumps({Path(path).stem: answers(path, images) for path in paths}))
