//! Data parallelism: a copy of the networks on each device, and the sum of their gradients.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use burn::module::AutodiffModule;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::networks::Networks;

/// What some micro-batches add to an update.
pub struct Share<B: AutodiffBackend> {
    pub gradients: GradientsParams,
    /// The terms of a [`Tally`](super::objective::Tally).
    pub terms: Tensor<B::InnerBackend, 1>,
}

pub struct Replicas<B: AutodiffBackend> {
    devices: Vec<B::Device>,
    /// One lasting thread per device: GPU runtimes keep a stream and its memory for each thread.
    threads: Option<ThreadPool>,
}

impl<B: AutodiffBackend> Replicas<B> {
    pub fn new(devices: &[B::Device]) -> Result<Self> {
        let threads = (devices.len() > 1)
            .then(|| ThreadPoolBuilder::new().num_threads(devices.len()).build())
            .transpose()?;
        Ok(Self { devices: devices.to_vec(), threads })
    }

    /// Where the networks and the optimiser are.
    pub fn main(&self) -> &B::Device {
        &self.devices[0]
    }

    pub fn count(&self) -> usize {
        self.devices.len()
    }

    /// Deals `items` out to the devices, and sums what `work` makes of them on the main one.
    pub fn sum<M: AutodiffModule<B>, T: Send>(
        &self,
        networks: &Networks<M>,
        items: Vec<T>,
        work: impl Fn(&Networks<M>, Vec<T>, &B::Device) -> Result<Share<B>> + Sync,
    ) -> Result<Share<B>> {
        let Some(threads) = &self.threads else { return work(networks, items, self.main()) };
        let mut hands: Vec<_> = self.devices.iter().take(items.len()).map(|_| Vec::new()).collect();
        for (index, item) in items.into_iter().enumerate() {
            hands[index % self.devices.len()].push(item);
        }
        let jobs: Vec<_> = (hands.into_iter().zip(&self.devices))
            .map(|(hand, device)| {
                Mutex::new(Some((Networks(networks.0.clone().fork(device)), hand)))
            })
            .collect();

        // A thread that had not started could pick up its job while it helps another replica, and
        // then wait for that replica's phase to end.
        let started = Barrier::new(threads.current_num_threads());
        let shares = threads.broadcast(|thread| {
            started.wait();
            let job =
                jobs.get(thread.index())?.lock().unwrap_or_else(PoisonError::into_inner).take();
            let (replica, hand) = job?;
            let run = AssertUnwindSafe(|| work(&replica, hand, &self.devices[thread.index()]));
            Some(catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))))
        });
        let (mut accumulator, mut terms) = (GradientsAccumulator::new(), Vec::new());
        for (index, share) in shares.into_iter().flatten().enumerate() {
            let share = share.with_context(|| {
                format!("replica {index} failed, so training has stopped; any checkpoint is intact")
            })?;
            accumulator
                .accumulate(&networks.0, share.gradients.to_device(self.main(), &networks.0));
            terms.push(share.terms.to_device(self.main()));
        }
        let terms = terms.into_iter().reduce(Tensor::add).context("an update has no questions")?;
        Ok(Share { gradients: accumulator.grads(), terms })
    }
}
