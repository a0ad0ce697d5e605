from tests.rules.fixing import assert_fixed, line_text, memory_rules, paste, run_source
from tests.support import finding

RULE = "chained-wrappers"

SOURCE = """
encoder = nn.DataParallel(nn.Sequential(nn.Linear(64, 2048), nn.ReLU())).cuda()
decoder = nn.DataParallel(nn.Sequential(nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 4))).cuda()
# set-up
for step in range(3):
    inputs = torch.randn(32768, 64)
    features = encoder(inputs)
    outputs = decoder(features)
    outputs.square().mean().backward()
"""


def test_one_wrapper_around_both_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE]
    assert line_text(before, found) == "outputs = decoder(features)"

    cured = paste(SOURCE.replace("features = encoder(inputs)", ""), found.fix, "# set-up", "outputs =")
    assert_fixed(before, run_source(tmp_path, cured), RULE)


def test_features_that_are_mixed_across_the_batch_in_between_must_be_gathered(tmp_path):
    run = run_source(tmp_path, SOURCE.replace("decoder(features)", "decoder(features - features.mean(0))"))
    assert RULE not in memory_rules(run)


def test_lists_of_features_are_followed_past_the_calls_between(tmp_path):
    source = """
        class Generator(nn.Sequential):
            def forward(self, x):
                return [self[0](x), self[1](x)]

        class Sampler(nn.Linear):
            def forward(self, features):
                return [nn.Linear.forward(self, feature[:, :8]) for feature in features]

        generator = nn.DataParallel(Generator(nn.Linear(64, 1024), nn.Linear(64, 2048))).cuda()
        sampler = nn.DataParallel(Sampler(8, 4)).cuda()
        for step in range(3):
            queries = generator(torch.randn(16384, 64))
            keys = generator(torch.randn(16384, 64))
            sampled_keys = sampler(keys)
            sampled_queries = sampler(queries)
            sum((q * k.detach()).mean() for q, k in zip(sampled_queries, sampled_keys)).backward()
    """
    found = finding(run_source(tmp_path, source), RULE)
    assert "Generator gathers 2 outputs" in found.message
    # Three quarters of both calls' features leave the first GPU.
    assert found.saves_bytes >= 0.7 * 2 * 16384 * (1024 + 2048) * 4
