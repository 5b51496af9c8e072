"""A real checkpoint whose next token depends on the last one alone, so that tests know its every answer."""

import itertools

import torch

from checkpoints import tiny_model
from inflight_preprocessing import encode, load_tokenizer

CYCLE = " quick brown鑫🙂é fox,\n"  # follows any prompt, over and over
QUESTION, ANSWER = "Is it so?", " yes"  # then EOS
EOS = 2
MAX_SEQ_LEN = 65536
FOREVER = 60000  # tokens: more than any test waits for


def cycle_ids(tokenizer):
    return _following(tokenizer, "The", CYCLE)


def _following(tokenizer, prompt, text):
    head, whole = encode(tokenizer, [prompt, prompt + text])
    return whole[len(head) :]


def scripted_checkpoint(folder, tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder)
    cycle = cycle_ids(tokenizer)
    answer = [encode(tokenizer, [QUESTION])[0][-1], *_following(tokenizer, QUESTION, ANSWER), EOS]
    successors = dict([*itertools.pairwise([cycle[-1], *cycle]), *itertools.pairwise(answer)])
    assert len(successors) == len(cycle) + len(answer) - 1, "a token occurs twice in the script"

    model = tiny_model(
        "llama", vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=MAX_SEQ_LEN, num_hidden_layers=1
    )
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for parameter in (embedding, head, model.model.layers[0].self_attn.o_proj.weight):
            parameter.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        embedding[:, 0] = 1  # other tokens act as the cycle's last
        for axis, (token, successor) in enumerate(successors.items()):
            embedding[token] = torch.eye(embedding.shape[1])[axis]
            head[successor, axis] = 1
    model.save_pretrained(folder)
    return folder
