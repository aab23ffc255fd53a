//! Data parallelism: a copy of the networks on each device, and the sum of their gradients.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use burn::module::AutodiffModule;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::link::Link;
use super::parameters::Flat;
use super::phases::Phase;
use crate::backend::faults;
use crate::networks::Networks;

/// What some micro-batches add to an update.
pub struct Share<B: AutodiffBackend> {
    pub gradients: Flat<B>,
    /// The terms of a [`Tally`](super::objective::Tally).
    pub terms: Tensor<B::InnerBackend, 1>,
}

pub struct Replicas<B: AutodiffBackend> {
    pub devices: Vec<B::Device>,
    link: Link,
    /// One lasting thread per device: GPU runtimes keep a stream and its memory for each thread.
    threads: Option<ThreadPool>,
}

impl<B: AutodiffBackend> Replicas<B> {
    pub fn new(devices: &[B::Device]) -> Result<Self> {
        let threads = (devices.len() > 1)
            .then(|| ThreadPoolBuilder::new().num_threads(devices.len()).build())
            .transpose()?;
        Ok(Self { devices: devices.to_vec(), link: Link::between::<B>(devices), threads })
    }

    /// Where the networks and the optimiser are.
    pub fn main(&self) -> &B::Device {
        &self.devices[0]
    }

    /// Gives every thread's unused memory back to its device.
    pub fn release(&self) {
        // A pass that has crashed leaves its graph until the next backward pass.
        Phase::Backward
            .during(|| Tensor::<B, 1>::zeros([1], self.main()).require_grad().backward());
        if let Some(threads) = &self.threads {
            threads.broadcast(|thread| faults::release::<B>(&self.devices[thread.index()]));
        }
        self.devices.iter().for_each(faults::release::<B>);
    }

    /// The networks on each of the first `count` devices.
    fn replicate<M: AutodiffModule<B>>(
        &self,
        networks: &Networks<M>,
        count: usize,
    ) -> Result<Vec<Networks<M>>> {
        let (others, statistics) = (&self.devices[1..count], Flat::statistics(&networks.0));
        let mut replicas = vec![Networks(networks.0.clone().fork(self.main()))];
        for (values, device) in
            self.link.copy(&Flat::values(&networks.0), others)?.iter().zip(others)
        {
            replicas.push(Networks(values.put_into(networks.0.clone()).fork(device)));
        }
        // All replicas share any running statistics, which belong on the main device.
        statistics.put_into(networks.0.clone());
        Ok(replicas)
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
        let replicas = self.replicate(networks, hands.len())?;
        let jobs: Vec<_> =
            replicas.into_iter().zip(hands).map(|job| Mutex::new(Some(job))).collect();

        // A thread that had not started could pick up its job while it helps another replica, and
        // then wait for that replica's phase to end.
        let started = Barrier::new(threads.current_num_threads());
        let shares = threads.broadcast(|thread| {
            started.wait();
            let job =
                jobs.get(thread.index())?.lock().unwrap_or_else(PoisonError::into_inner).take();
            let (replica, hand) = job?;
            let device = &self.devices[thread.index()];
            let run = AssertUnwindSafe(|| {
                faults::checked::<B, _>(device, || work(&replica, hand, device))
            });
            Some(catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))))
        });
        faults::check()?;
        let (mut total, main): (Option<Share<B>>, _) = (None, &self.devices[..1]);
        for (index, share) in shares.into_iter().flatten().enumerate() {
            let share = share.with_context(|| {
                format!("replica {index} failed, so training has stopped; any checkpoint is intact")
            })?;
            let Some(total) = &mut total else {
                total = Some(share);
                continue;
            };
            total.gradients.add(self.link.copy(&share.gradients, main)?.remove(0));
            total.terms = total.terms.clone() + self.link.send(share.terms, main)?.remove(0);
        }
        total.context("an update has no questions")
    }
}
