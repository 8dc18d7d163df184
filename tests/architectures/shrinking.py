"""Small versions of any Transformers config. Fields are known only by the form of their names."""

import math
import re

DEPTH = re.compile(
    r"(?!.*(kv_shared|nextn|mtp|dense|conv_pos|feat_extract|bucket|per_))"
    r"(n|num|.*_num)_(\w+_)?(layers?|blocks)|(encoder|decoder|vision|text)_layers|(\w+_)?depth|layers"
)
STAGES = re.compile(
    r"(\w+_)?depths|num_encoder_blocks|num_block_repeats|block_sizes|stage_num_blocks"
)
WIDTH = re.compile(
    r"(?!.*(head|expert|num_|moe))(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim"
    r"|d_model|n_embd|emb_dim|projection_dim|model_dim|d_embed|lru_width|word_embed_proj_dim|output_dim)|dim"
)
INNER = re.compile(
    r"(\w+_)?(intermediate_size|intermediate_dim|ffn_dim|ff_dim|mlp_dim|ffn_hidden_size|feedforward"
    r"|feed_forward_size|d_ff|d_inner|n_inner|dff)(_\w+)?"
)
HEADS = re.compile(r"(\w+_)?(heads|n_head|num_head)(_kv)?")
HEAD_WIDTH = re.compile(
    r"(?!.*(rope|qk_|v_head))(\w+_)?(head_dim|head_size|d_head|d_kv|kv_channels)"
)
EXPERTS = re.compile(r"(\w+_)?(num|n)_(local_|routed_)?experts")
CHOSEN = re.compile(r"(?!index)\w*(experts_per_tok|topk|top_k|selected_experts|moe_k$)\w*")
PERIOD = re.compile(r"\w+_(period|interval|pattern|every_n_layers|sparse_step)")
FIRST = re.compile(r"\w+_layer_offset|first_k_dense_replace|\w*dense_layers|\w+_layer_start_index")
VOCABULARY = re.compile(r"\w*vocab_size\w*")
TOKEN = re.compile(r"\w*(token_id|token_index|pad_index|padding_idx)s?")

WORDS = 600
CAPS = {
    EXPERTS: 4,
    CHOSEN: 2,
    FIRST: 1,
    PERIOD: 2,
    VOCABULARY: WORDS,
    INNER: 64,
    re.compile(r"\w*_lora_rank|\w*(state_size|d_state)"): 16,
    re.compile(r"n_groups?|\w+_n_groups|topk_group|\w*shared_experts"): 1,
    re.compile(r"num_kv_shared_layers|num_nextn_predict_layers"): 0,
}


def candidates(settings):
    """From the smallest to the least changed. A model may accept only some of them."""
    for widths in (_tiny, _fewer_heads, _same_widths):
        for layers in (2, 4):
            yield _shrunk(settings, widths, layers, {})
    yield settings


def _shrunk(settings, widths, layers, tokens):
    changed = {}
    for name, value in settings.items():
        name = name if isinstance(name, str) else ""
        if isinstance(value, dict) and name.endswith(("config", "configs", "encoder", "decoder")):
            changed[name] = _shrunk(value, widths, layers, tokens)
        elif TOKEN.fullmatch(name):
            changed[name] = _token(value, tokens)
        elif STAGES.fullmatch(name) and isinstance(value, list | tuple):
            changed[name] = [min(n, layers // 2) if type(n) is int else n for n in value]
        elif type(value) is int:
            caps = [cap for pattern, cap in CAPS.items() if pattern.fullmatch(name)]
            changed[name] = min([value, *caps])
    numbers = {name: n for name, n in settings.items() if type(n) is int and n > 0}
    if widths is _tiny and "head_dim" in settings:  # Some have no default, and need one.
        numbers.setdefault("head_dim", 16)
    result = settings | changed | widths(numbers) | _shallow(settings, numbers, layers)
    return {name: value for name, value in result.items() if name != "stage_names"}


def _token(value, tokens):
    """Special tokens move to the end of the smaller vocabulary, and stay distinct."""
    if isinstance(value, list | tuple):
        return [_token(each, tokens) for each in value]
    if type(value) is not int or value < WORDS - 50:
        return value
    return tokens.setdefault(value, WORDS - 1 - len(tokens))


def _named(pattern, numbers):
    return {name: n for name, n in numbers.items() if pattern.fullmatch(str(name))}


def _shallow(settings, numbers, layers):
    """As few layers as keep one of each kind that the per-layer lists name."""
    changed = {}
    for name, depth in _named(DEPTH, numbers).items():
        lists = {
            key: value
            for key, value in settings.items()
            if isinstance(value, list | tuple) and len(value) == depth > layers
        }
        kept = set(range(min(depth, 1)))
        for values in lists.values():
            firsts = {values.index(each) for each in values}
            kept |= firsts if len(firsts) <= 4 else set()
        spare = (index for index in range(depth) if index not in kept)
        while len(kept) < min(layers, depth):
            kept.add(next(spare))
        changed[name] = len(kept)
        changed |= {key: [values[i] for i in sorted(kept)] for key, values in lists.items()}
        for key, value in settings.items():  # Such lists name layers by their numbers.
            if isinstance(value, dict) and key.startswith("per_layer"):
                own = {int(number): each for number, each in value.items()}
                changed[key] = {new: own[old] for new, old in enumerate(sorted(kept)) if old in own}
            is_numbers = isinstance(value, list | tuple) and {*map(type, value)} == {int}
            if is_numbers and key not in lists and re.search(r"ind(ic|ex)es|layers|_ids?x?$", key):
                changed[key] = [min(each, len(kept) - 1) for each in value]
                if key == "out_indices" and len(value) > 1:  # Each stage needs a layer of its own.
                    changed |= {name: max(len(kept), len(value)), key: [*range(1, len(value) + 1)]}
                changed |= dict.fromkeys({"out_features"} & settings.keys())
    return changed


def _tiny(numbers):
    heads = _named(HEADS, numbers)
    most = max(heads.values(), default=0)
    return {
        **dict.fromkeys(_named(WIDTH, numbers), 32),
        **dict.fromkeys(_named(HEAD_WIDTH, numbers), 16),
        **{name: 2 if count == most else 1 for name, count in heads.items()},
    }


def _fewer_heads(numbers):
    """Each head keeps its width, on which much else may depend."""
    heads = _named(HEADS, numbers)
    most = numbers.get("num_attention_heads") or max(heads.values(), default=16)
    factor = most // (2 if most % 2 == 0 else 1)
    sizes = heads | _named(WIDTH, numbers)
    return {name: math.ceil(size / factor) for name, size in sizes.items()}


def _same_widths(numbers):
    return {}
