"""A Flask app in front of a running deployment. All of gunicorn's workers and threads share the one client.

gunicorn --chdir docs/examples --preload --workers 3 --threads 4 flask_app:app
curl localhost:8000/generate --json '{"prompt": "Once upon a time", "max_tokens": 20}'
"""

from flask import Flask, Response, request

import tprank

# A web request sets only these: another parameter, such as `images`, could name this host's files.
PARAMETERS = ("max_tokens", "temperature", "top_p", "seed", "stop")
STATUS = {tprank.InvalidRequest: 400, tprank.Overloaded: 429, tprank.RequestTimeout: 504}

app = Flask(__name__)
client = tprank.Client(timeout=300)  # TPRANK_CONNECT, else the only live deployment
MODEL = client.info()["model"]  # with --preload this connects before the fork, which is fine


def caller():
    """Each visitor gets turns and a cache scope of their own. An app with logins would use the user's name."""
    return client.for_caller(request.remote_addr)


def arguments():
    body = request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get("prompt"), str):
        raise tprank.InvalidRequest("should be a string", "prompt")
    return body["prompt"], {name: body[name] for name in PARAMETERS if name in body}


@app.post("/generate")
def generate():
    prompt, params = arguments()
    answer = caller().generate(prompt, **params)
    return {"model": MODEL, "text": answer.text, "finish_reason": answer.finish_reason}


@app.post("/stream")
def stream():
    prompt, params = arguments()
    chunks = caller().stream(prompt, **params)
    first = next(chunks)  # a refusal comes now, while the status can still be chosen

    def texts():
        with chunks:  # gunicorn closes this generator when the reader has gone, and that cancels the request
            yield first.text
            yield from (chunk.text for chunk in chunks)

    return Response(texts(), mimetype="text/plain")


@app.errorhandler(tprank.TprankError)
def refuse(error):
    return {"error": str(error)}, STATUS.get(type(error), 503)
