"""From a `ModelSpec` to the description that a back end runs."""

from typing import cast

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.architectures import EncoderDecoder
from encoderq_worker.models.heads import TokenHead
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec, reading
from encoderq_worker.models.stacks import GenerationConfig, Stacks


def load_network(spec: ModelSpec) -> Network:
    """The encoder, with the heads that the spec's tasks need."""
    architecture = spec.architecture
    if spec.has_decoder:
        raise ModelError(
            f"{spec.config['model_type']} is an encoder-decoder, and this is for encoders alone. "
            "It has no engines to build: encoderq worker serves it as it is"
        )
    with reading(spec.folder):
        network = architecture.encoder(spec.scores_texts, spec.max_tokens)
        if spec.late_interaction:
            network.token_head = TokenHead(spec.head_layers) if spec.head_layers else None
        elif spec.score_tokens:
            network.text_layers = architecture.logit_score(spec.score_tokens)
        elif spec.scores_texts and not spec.layers:
            network.text_layers = architecture.text_classifier(len(spec.labels))
        else:
            network.text_layers = spec.head_layers
        if "tag" in spec.tasks:
            network.token_head = TokenHead(architecture.token_classifier(len(spec.labels)))
        if "embed_sparse" in spec.tasks:
            layers = architecture.masked_lm(network.embeddings.token_embeddings)
            network.token_head = TokenHead(layers, spec.sparse_pooling)
    return network


def load_stacks(spec: ModelSpec) -> tuple[Stacks, GenerationConfig]:
    """The weights and the generation settings of an encoder-decoder."""
    architecture = cast(EncoderDecoder, spec.architecture)
    with reading(spec.folder):
        return architecture.stacks(), architecture.search
