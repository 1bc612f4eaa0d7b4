"""A verdict follows from what a program computes, and not from how it is written."""

import pytest

TOKENS = {
    "losses().sum() * world / total(mask.sum())": "equal",
    "losses().sum() * (world / total(mask.sum()).item())": "equal",
    "(losses().sum(1) / mask.sum(1)).mean()": "equal",
    "in_bfloat16(lambda: losses().sum(1).mean())": "equal",
    "F.cross_entropy(model(x).transpose(1, 2), y)": "mean-of-means",
    "losses().sum() / mask.sum()": "mean-of-means",
    "losses().sum() / int(mask.sum())": "mean-of-means",
    "losses()[mask].mean()": "mean-of-means",
    "losses().sum() * (1 / mask.sum())": "mean-of-means",
    "losses().sum() * (1 / mask.sum().item())": "mean-of-means",
    "(losses() / mask.sum()).sum()": "mean-of-means",
    "(losses() * (mask / mask.sum())).sum()": "mean-of-means",
    "losses().sum() * world / (int(mask.sum()) * world) / 4": "mean-of-means",
    "losses().sum() / total(mask.sum())": "gradient-scale",
    "losses().sum() / total(torch.tensor([int(mask.sum())], device='cuda'))": "gradient-scale",
    "losses().sum()": "gradient-scale",
}


@pytest.mark.slow
def test_losses_over_padded_tokens_with_dropout_and_workers(verdicts):
    source = """
        lengths = [2, 3, 9, 1, 7, 2, 8, 1] * 4 * len(CASES)
        torch.manual_seed(0)
        rows = [(torch.randn(n, 6), torch.randint(4, (n,))) for n in lengths]
        def pad(samples):
            xs, ys = zip(*samples)
            return nn.utils.rnn.pad_sequence(xs, True), nn.utils.rnn.pad_sequence(ys, True, -100)
        def losses():
            return F.cross_entropy(model(x).transpose(1, 2), y, reduction="none")
        def in_bfloat16(function):
            with torch.autocast("cuda", torch.bfloat16):
                return function()
        model = DDP(mlp(nn.Dropout(0.5)))
        optimizer = torch.optim.Adam(model.parameters(), 0.1 * world)
        sampler = DistributedSampler(rows, shuffle=False)
        for case, batch in zip(CASES, DataLoader(rows, 4, sampler=sampler, collate_fn=pad, num_workers=1)):
            x, y = (each.cuda() for each in batch)
            mask = y != -100
            optimizer.zero_grad()
            case().backward()
            optimizer.step()
    """
    assert verdicts(source, TOKENS) == TOKENS


SAMPLES = {
    "backward(loss())": "equal",
    "backward(loss(x + torch.randn_like(x)))": "equal",
    "backward(loss((x[:, None] * (0.5 + torch.rand(len(x), 1, 1).cuda()).floor())[:, 0]))": "equal",
    "backward(loss(x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).cuda()))": "equal",
    "(backward(loss() / world), scale(world))": "equal",
    "(backward(loss()), clip(0.01))": "equal",
    "backward(contrastive(torch.distributed.nn.all_gather))": "equal",
    "backward(loss() / world)": "gradient-scale",
    "backward(loss() * (1 / world))": "gradient-scale",
    "backward(loss() / torch.tensor(world))": "gradient-scale",
    "(backward(loss()), scale(1 / world))": "gradient-scale",
    "(backward(loss()), scale(world))": "gradient-scale",
    "(backward(loss() / world), clip(0.01))": "gradient-scale",
    "backward(loss(x - x.mean(0)))": "per-rank-statistics",
    "backward(torch.cov(model(x).T).square().sum())": "per-rank-statistics",
    "backward(contrastive(plain_gather))": "gather-drops-gradients",
    # Sound, but one rank with the joined batch is no longer the same program.
    "backward(loss(reduction='sum') / BATCH)": "withheld",
    "backward(loss() * np.random.default_rng().uniform())": "withheld",
    "backward((out := model(x)).mean() + out.square().mean() * (99 / len(sampler)))": "withheld",
    "backward(loss(x + from_the_previous_rank(x)))": "withheld",
    "backward(loss(0.7 * x + 0.3 * x.flip(0)))": "withheld",
    "backward(loss(0.7 * x + 0.3 * x[torch.randperm(len(x))]))": "withheld",
    "backward(loss(x + torch.randn(2 * len(x), 6).cuda().view(2, -1, 6).prod(0)))": "withheld",
}


@pytest.mark.slow
def test_losses_over_samples_with_random_augmentation_and_batch_norm(verdicts):
    source = """
        import torch.distributed.nn
        BATCH = 5
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return {"x": x + torch.randn(6), "y": y}
        def loss(inputs=None, **options):
            return F.cross_entropy(model(x if inputs is None else inputs), y, **options)
        def backward(loss):
            loss.backward()
        def scale(factor):
            for parameter in model.parameters():
                parameter.grad *= factor
        def clip(limit):
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        def plain_gather(own):
            dist.all_gather(parts := [torch.empty_like(own) for _ in range(world)], own)
            return parts[:rank] + [own] + parts[rank + 1 :]
        def from_the_previous_rank(own):
            ways = [(dist.isend, own, (rank + 1) % world), (dist.irecv, own.clone(), (rank - 1) % world)]
            for work in dist.batch_isend_irecv([dist.P2POp(*way) for way in ways]):
                work.wait()
            return ways[1][1]
        def contrastive(gather):
            a, b = model(torch.cat([x, x.square()])).chunk(2)
            labels = torch.arange(len(a), device="cuda") + rank * len(a)
            return F.cross_entropy(a @ torch.cat(gather(b)).T, labels)
        data = Noisy(torch.randn(400, 6), torch.randint(4, (400,)))
        model = DDP(mlp(nn.BatchNorm1d(8)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        sampler = DistributedSampler(data)
        for case, batch in zip(CASES, DataLoader(data, BATCH, sampler=sampler)):
            x, y = batch["x"].cuda(), batch["y"].cuda()
            optimizer.zero_grad()
            case()
            optimizer.step()
    """
    assert verdicts(source, SAMPLES) == SAMPLES


@pytest.mark.slow
def test_an_epochs_uneven_last_batch_is_not_accused(compared):
    result = compared("""
        model = DDP(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in DataLoader(torch.randn(21, 6)[rank::world], 4):
            optimizer.zero_grad()
            model(x.cuda()).square().mean().backward()
            optimizer.step()
    """)
    assert (result.findings, len(result.equal)) == ([], 2) and "last batch" in result.obstacle


NO_LOADER = {
    "F.mse_loss(model(x.cuda()), y.cuda())": "equal",
    "F.mse_loss(model(torch.tensor(x.numpy(), device='cuda')), y.to('cuda'))": "equal",
    "F.mse_loss(model(x.cuda()), y.cuda()) / world": "gradient-scale",
    # These count on the CPU, in the batch that was not replaced.
    "model(x.cuda()).mul(y.cuda() > 0).sum() * world / total((y > 0).sum().cuda())": "withheld",
    "F.mse_loss(model(x.cuda()), y.cuda(), reduction='sum') / len(x)": "withheld",
    # Time is the first dimension, so joining along it makes longer sequences.
    "model(x.cuda().cumsum(0)).square().mean()": "withheld",
    # Each rank slices what is already on its GPU.
    "model(on_gpu[4 * rank : 4 * rank + 4]).square().mean()": "withheld",
}


@pytest.mark.slow
def test_batches_that_come_from_no_loader(verdicts):
    source = """
        on_gpu = torch.linspace(-1, 2, 48, device="cuda").view(8, 6)
        model = DDP(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        source = np.random.default_rng(rank)
        for case in CASES:
            x, y = (torch.from_numpy(source.normal(rank, size=(4, n))).float() for n in (6, 4))
            optimizer.zero_grad()
            case().backward()
            optimizer.step()
    """
    assert verdicts(source, NO_LOADER) == NO_LOADER
