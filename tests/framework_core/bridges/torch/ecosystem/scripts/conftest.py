"""The whole suite loads this, so only its fixtures import PyTorch."""

import pytest


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    import tiny
    from transformers import BertForSequenceClassification

    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    folder = tmp_path_factory.mktemp("bert")
    return tiny.save_model(folder, BertForSequenceClassification, **settings)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    import tiny
    from transformers import LlamaForCausalLM

    settings = {"num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": None}
    return tiny.save_model(tmp_path_factory.mktemp("llama"), LlamaForCausalLM, **settings)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its first choice of device and precision for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
