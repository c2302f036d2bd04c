"""The stated limits. Each is above what users really send; past one, a request is refused at once."""

MESSAGE_BYTES = 16 * 2**20
"""One request's body, apart from its images."""
IMAGE_BYTES = 64 * 2**20
"""All of one request's image files."""
FRAME_BYTES = 2 * MESSAGE_BYTES + IMAGE_BYTES
"""The largest frame; a larger one drops its connection. The margin lets a body that is too large get an answer."""

MESSAGE_VALUES = 4 * 2**20
"""Values in one body, a list or map counting as CONTAINER_COST: a one-byte empty map unpacks to 72 bytes."""
CONTAINER_COST = 32

LIST_ITEMS = 2**20
MAP_ITEMS = 2**16
NESTING = 32
REQUEST_ID_BYTES = 64

CHOICES = 128
LABELS = 256
BEAMS = 32
STOP_STRINGS = 64
STOP_STRING_CHARS = 1024
STOP_TOKEN_IDS = 1024
TOP_LOGPROBS = 64
NGRAM_SIZE = 128
TEXTS = 256
ENTITY_CHARS = 2**20
"""One text in which entities are to be found. Tokenising it takes some hundred bytes a character."""
SCHEMA_CHARS = 2**17
REGEX_CHARS = 2**14
FORCED_BYTES = 2**17
"""Text in a row that a grammar leaves no choice of, times the request's choices or beams."""

IMAGES = 64
IMAGE_PIXELS = 2**26
"""The pixels of one image, which admits the photo of a 64-megapixel camera."""
IMAGE_ASPECT = 200
"""An image's longer side over its shorter. Processors enlarge the shorter, so a sliver would grow without bound."""

AUDIO_SECONDS = 24 * 3600
"""The length of one recording."""

OPEN_REQUESTS_A_CLIENT = 1024
OPEN_REQUEST_BYTES = 256 * 2**20
"""The memory of all of a replica's open requests: their bodies, and what their tasks are estimated to take."""
OPEN_PIXEL_BYTES = 256 * 2**20
"""The decoded images of a replica's open requests. Further ones wait, since a small file may hold a large image."""

BACKLOG_BYTES = 32 * 2**20
"""Replies kept for one client that doesn't read them."""
