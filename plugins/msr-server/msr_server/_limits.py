"""What the server accepts, and how long it waits."""

BODY_BYTES = 100 << 20
AUDIO_SECONDS = 2 * 3600
#: Recordings in one conversation. Each earlier one is transcribed again.
RECORDINGS = 64
#: Images in one conversation, and their pixels together.
IMAGES = 64
PIXELS = 500_000_000
SPEECH_CHARACTERS = 20_000
MAX_PENDING = 128
#: How long a client may neither send the rest of its request nor read the answer.
STALL_SECONDS = 120.0
DRAIN_SECONDS = 30
