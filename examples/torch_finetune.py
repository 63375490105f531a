"""Fine-tune a model beside whatever is serving on the device. Watch it with `kvtop`.

    python examples/torch_finetune.py [cpu | cuda:0]

Neighbours give up cache while an epoch runs, and may use the room again between epochs.
"""

import sys

import torch

import kvcached


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    with kvcached.Tenant("finetune", device) as tenant, kvcached.torch_memory(tenant, "64MiB"):
        # Weights and optimizer state last for the whole run.
        layers = [torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64)]
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for epoch in range(3):
            # Activations last for an epoch.
            with kvcached.torch_memory(tenant, "256MiB"):
                for batch in torch.randn(40, 256, 64, device=device):
                    loss = torch.nn.functional.mse_loss(model(batch), batch.flip(-1))
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                beside = [each.ipc for each in kvcached.tenants() if each.ipc != tenant.name]
                print(f"epoch {epoch}: loss {loss.item():.3f}, beside {beside}")


if __name__ == "__main__":
    main(*sys.argv[1:])
