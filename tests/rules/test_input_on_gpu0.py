from tests.rules.fixing import assert_fixed, line_text, memory_rules, prose, run_source, swap
from tests.support import MIB, finding, profile_file, write_script

RULE = "input-on-gpu0"


def test_the_inputs_stay_on_the_host_and_the_targets_still_move(tmp_path):
    source = """
    def train(model, criterion, device):
        for step in range(3):
            inputs, targets = torch.empty(16, 3, 1024, 1024), torch.randint(7, (16,))
            inputs, targets = inputs.to(device), targets.to(device)
            loss = criterion(model(inputs), targets)
            loss.backward()

    network = nn.DataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 7))).cuda()
    train(network, nn.CrossEntropyLoss(), "cuda")
    """
    before = run_source(tmp_path, source)
    found = finding(before, RULE)
    assert "inputs.to(device)" in line_text(before, found)
    assert "16 × 3 × 1024 × 1024" in found.message
    assert "the wrapper's args[0] on the host" in prose(found.fix) and f"train.py:{found.line}." in found.fix
    assert_fixed(before, run_source(tmp_path, swap(source, "inputs, targets = inputs", found.fix, 2)), RULE)


def test_a_dict_batch_that_is_moved_whole_and_converted(tmp_path):
    source = """
    class Net(nn.Linear):
        def forward(self, clips, labels):
            return F.cross_entropy(super().forward(clips.mean((2, 3))), labels.long(), reduction="none")

    model = nn.DataParallel(Net(3, 7)).cuda()
    for step in range(3):
        batch = {"clips": torch.empty(16, 3, 1024, 1024, dtype=torch.uint8), "labels": torch.randint(7, (16,))}
        batch = {key: value.cuda().float() for key, value in batch.items()}
        model(**batch).mean().backward()
    """
    before = run_source(tmp_path, source)
    assert "kwargs['clips']" in finding(before, RULE).fix
    assert_fixed(before, run_source(tmp_path, source.replace("value.cuda()", "value")), RULE)


def test_an_input_that_the_loss_needs_on_the_gpu_is_left_alone(tmp_path):
    run = run_source(
        tmp_path,
        """
        model = nn.DataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 3, 1))).cuda()
        for step in range(3):
            images = torch.empty(16, 3, 1024, 1024).cuda()
            colours = model(images)
            loss = F.l1_loss(colours, images.amax((2, 3), keepdim=True))
            loss.backward()
        """,
    )
    assert RULE not in memory_rules(run)


def test_the_batch_that_was_uploaded_when_the_run_stopped_does_not_hide_the_saving(tmp_path):
    source = """
    model = nn.DataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 7))).cuda()
    while True:
        clips = torch.empty(16, 3, 512, 512)
        clips = clips.cuda()
        model(clips).sum().backward()
    """
    assert finding(profile_file(write_script(tmp_path, source), steps=3), RULE).saves_bytes >= 35 * MIB
