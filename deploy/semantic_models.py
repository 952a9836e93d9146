"""Serves both models of the semantic cache: /v1/embeddings, and /predict for entailment.

    pip install aiohttp torch transformers
    python semantic_models.py

It takes one request at a time, has no API key, and uses a GPU if there is one.
"""

import argparse

import torch
from aiohttp import web
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TextModel:
    def __init__(self, kind: type[AutoModel], name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = kind.from_pretrained(name).to(DEVICE)
        self.run(["warm up"])  # the first run takes longer than a gateway waits

    @torch.inference_mode()
    def run(self, texts: list[str] | list[list[str]]) -> torch.Tensor:
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        if inputs["input_ids"].shape[1] > self.tokenizer.model_max_length:
            raise web.HTTPUnprocessableEntity(text="the text is too long for the model")
        return self.model(**inputs)[0]


def new_app(embedder: TextModel, classifier: TextModel) -> web.Application:
    async def embeddings(request: web.Request) -> web.Response:
        vector = embedder.run([(await request.json())["input"]])[0].mean(dim=0)
        return web.json_response({"data": [{"index": 0, "embedding": vector.tolist()}]})

    async def predict(request: web.Request) -> web.Response:
        rows = classifier.run((await request.json())["inputs"]).softmax(dim=-1).tolist()
        labels = classifier.model.config.id2label
        return web.json_response(
            [[{"label": labels[n], "score": score} for n, score in enumerate(row)] for row in rows]
        )

    app = web.Application()
    app.add_routes([web.post("/v1/embeddings", embeddings), web.post("/predict", predict)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--embeddings-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--entailment-model", default="facebook/bart-large-mnli")
    flags = parser.parse_args()
    app = new_app(
        TextModel(AutoModel, flags.embeddings_model),
        TextModel(AutoModelForSequenceClassification, flags.entailment_model),
    )
    web.run_app(app, host=flags.host, port=flags.port)
