"""The server's own routes. Each is an extension like any plugin's, and comes before those."""

from msr_server._routes.conversations.chat import Chat
from msr_server._routes.conversations.responses import Responses
from msr_server._routes.listing import Listing
from msr_server._routes.run import AnyTopology
from msr_server._routes.speech import Speech
from msr_server._routes.texts import Embeddings, Reranking
from msr_server._routes.transcription import Transcription

OWN = (Chat, Responses, Speech, Transcription, Embeddings, Reranking, AnyTopology, Listing)
