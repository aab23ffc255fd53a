//! How tensors get from one device to another.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;

use crate::backend::{card, faults, is_cpu};
use crate::training::parameters::Flat;

/// Small tensors travel together, up to this many values, since every copy waits for both devices.
const VALUES_PER_COPY: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    /// The CPU's replicas share its memory.
    Shared,
    Nccl,
    /// Burn's own copy needs NCCL, and does not exist on WGPU.
    Host,
}

impl Link {
    /// Says which one a GPU gets.
    pub fn between<B: Backend>(devices: &[B::Device], may_use_nccl: bool) -> Self {
        let (count, wants_nccl) = (devices.len(), may_use_nccl && card::is_cuda(&devices[0]));
        if count == 1 || is_cpu::<B>() {
            Self::Shared
        } else if wants_nccl && card::has_nccl() {
            note!("{count} GPUs exchange weights and gradients through NCCL");
            Self::Nccl
        } else {
            let hint = if wants_nccl {
                "; NCCL is faster, and needs libnccl.so on the loader's path"
            } else {
                ""
            };
            note!("{count} GPUs exchange weights and gradients through the host{hint}");
            Self::Host
        }
    }

    /// A copy of `tensors`, which are on one device, on each of the other `devices`.
    pub fn copy<B: AutodiffBackend>(
        self,
        tensors: &Flat<B>,
        devices: &[B::Device],
    ) -> Result<Vec<Flat<B>>> {
        if self == Self::Shared || devices.is_empty() {
            return Ok(devices.iter().map(|_| Flat(tensors.0.clone())).collect());
        }
        let mut copies: Vec<_> = devices.iter().map(|_| Flat(Vec::new())).collect();
        let mut rest = &tensors.0[..];
        while let Some((_, first)) = rest.first() {
            let (mut count, mut values) = (1, first.dims()[1]);
            while count < rest.len() && values + rest[count].1.dims()[1] <= VALUES_PER_COPY {
                values += rest[count].1.dims()[1];
                count += 1;
            }
            let parcel;
            (parcel, rest) = rest.split_at(count);
            let joined = Tensor::cat(parcel.iter().map(|part| part.1.clone()).collect(), 1);
            for (copy, joined) in copies.iter_mut().zip(self.send(joined.squeeze_dim(0), devices)?)
            {
                let mut start = 0;
                for (id, part) in parcel {
                    copy.0.push((*id, joined.clone().narrow(0, start, part.dims()[1]).unsqueeze()));
                    start += part.dims()[1];
                }
            }
        }
        Ok(copies)
    }

    pub fn send<B: Backend>(
        self,
        values: Tensor<B, 1>,
        devices: &[B::Device],
    ) -> Result<Vec<Tensor<B, 1>>> {
        if self != Self::Nccl {
            let data = values.try_into_data()?;
            return Ok(devices
                .iter()
                .map(|device| Tensor::from_data(data.clone(), device))
                .collect());
        }
        // CubeCL receives into a buffer that queued kernels may still read, and lets go of the
        // source before the copy has ended. Waiting on both sides of it closes both races.
        let source = values.device();
        let wait = || devices.iter().chain([&source]).try_for_each(B::sync);
        // It also finds that buffer only after the send has begun. If memory is short, let it run
        // out here, where trying again is safe.
        for device in devices {
            drop(Tensor::<B, 1>::empty(values.shape(), device));
        }
        wait()?;
        faults::check()?;
        faults::through_nccl(|| {
            let copies = devices.iter().map(|device| values.clone().to_device(device)).collect();
            wait()?;
            Ok(copies)
        })
    }
}
