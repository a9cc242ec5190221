"""What the server accepts, and how long it waits."""

BODY_BYTES = 100 << 20
#: A form with a recording, which waits on disk. Two hours of WAV at 48 kHz in stereo are 1.3 GiB.
UPLOAD_BYTES = 2 << 30
JSON_VALUES = 250_000
JSON_DEPTH = 64
JSON_DIGITS = 100
#: Enough for the longest text to be written wholly in escapes.
JSON_BACKSLASHES = 10_000_000
#: Messages in chat, or items in Responses.
MESSAGES = 10_000
TOOLS = 1_000
STOPS = 256
#: Texts to embed, or documents to rerank.
TEXTS = 2_048
#: Each of a transcription's keywords is a field.
FORM_FIELDS = 1_000
#: All the text that one request gives a model: about a million tokens.
CHARACTERS = 4_000_000
#: The rate to which a large recording is brought, which is the one that speech models hear.
AUDIO_RATE = 16_000
AUDIO_SECONDS = 2 * 3600
#: Recordings in one request. Each earlier one of a conversation is transcribed again.
RECORDINGS = 64
#: Images in one request, and their pixels together.
IMAGES = 64
PIXELS = 500_000_000
SPEECH_CHARACTERS = 20_000
MAX_PENDING = 128
#: What all requests may hold together: MiB of memory, and bytes of uploads on disk.
REQUEST_MEMORY = 2048
DISK_BYTES = 8 << 30
#: A request that holds no more than this of a room always finds space there.
FREE_BYTES = 64 << 10
#: Past these sizes of its body or its decoded media, a request's work gives way to that of others.
BULKY_BODY_BYTES = 1 << 20
BULKY_MEDIA_BYTES = 8 << 20
PACED_BYTES_PER_CORE = 8 << 20
#: A client that takes longer than this to move a piece loses its room to a request that needs it.
PIECE_BYTES = 64 << 10
SLOW_SECONDS = 5.0
#: A request's line and headers.
HEAD_BYTES = 64 << 10
HEAD_SECONDS = 20.0
#: Connections on which it is the client's turn. One more takes the place of the one that is longest silent.
WAITING_CONNECTIONS = 1_000
#: How long a client may neither send the rest of its request nor read the answer.
STALL_SECONDS = 120.0
#: How long open requests may go on once the server is told to stop, and then take to say that they end.
DRAIN_SECONDS = 30
LAST_WORD_SECONDS = 2
#: How long one call of a stage may take before `/health` fails.
STUCK_SECONDS = 300
