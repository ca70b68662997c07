import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tiny import NAME, TEXTS, close, places


@pytest.mark.parametrize("device", [None, NAME])
def test_embeddings_and_search(bert, device):
    ours, theirs = (SentenceTransformer(bert, device=x) for x in (device, "cpu"))
    assert (places(ours), places(theirs)) == ({NAME}, {"cpu"})
    close(ours.encode(TEXTS), theirs.encode(TEXTS))
    found = [x.encode(TEXTS, convert_to_tensor=True) for x in (ours, theirs)]
    close(*(util.semantic_search(x[:1], x, top_k=2) for x in found))


def test_reranking(bert):
    ours, theirs = CrossEncoder(bert), CrossEncoder(bert, device="cpu")
    assert places(ours) == {NAME}
    close(*(x.predict([TEXTS[:2], TEXTS[2:]]) for x in (ours, theirs)))


def test_fine_tuning_follows_the_cpu(bert):
    def losses(model):
        loss, found = MultipleNegativesRankingLoss(model), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        pairs = [
            util.batch_to_device(model.preprocess(x), model.device) for x in (TEXTS, TEXTS[::-1])
        ]
        for _ in range(3):
            optimizer.zero_grad()
            (value := loss(pairs, None)).backward()
            optimizer.step()
            found.append(value.item())
        return found

    ours = SentenceTransformer(bert)
    close(losses(ours), losses(SentenceTransformer(bert, device="cpu")))
    assert places(ours) == {NAME}
