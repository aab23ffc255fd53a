//! Data parallelism: a copy of the networks on each device, and the sum of their gradients.

mod link;
mod phases;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use burn::module::AutodiffModule;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::parameters::Flat;
use crate::backend::faults;
use crate::run::Networks;
use link::Link;
pub use phases::Phase;

/// What some micro-batches add to an update.
pub struct ReplicaGradients<B: AutodiffBackend> {
    pub gradients: Flat<B>,
    /// The [`Terms`](crate::run::Terms).
    pub terms: Tensor<B::InnerBackend, 1>,
}

pub struct Replicas<B: AutodiffBackend> {
    pub devices: Vec<B::Device>,
    link: Link,
    /// One lasting thread per device: GPU runtimes keep a stream and its memory for each thread.
    threads: Option<ThreadPool>,
}

impl<B: AutodiffBackend> Replicas<B> {
    pub fn new(devices: &[B::Device], may_use_nccl: bool) -> Result<Self> {
        let threads = (devices.len() > 1)
            .then(|| ThreadPoolBuilder::new().num_threads(devices.len()).build())
            .transpose()?;
        Ok(Self {
            devices: devices.to_vec(),
            link: Link::between::<B>(devices, may_use_nccl),
            threads,
        })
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

    /// Frees what a failed step has left, and forgets its fault.
    pub fn recover(&self) -> Result<()> {
        self.release();
        faults::clear();
        faults::checked::<B, _>(self.main(), || Ok(()))
    }

    /// The networks on each of the first `count` devices.
    fn replicate<M: AutodiffModule<B>>(
        &self,
        networks: &Networks<M>,
        count: usize,
    ) -> Result<Vec<Networks<M>>> {
        let (others, statistics) = (&self.devices[1..count], Flat::statistics(&networks.list));
        let mut replicas = vec![networks.with_list(networks.list.clone().fork(self.main()))];
        for (values, device) in
            self.link.copy(&Flat::values(&networks.list), others)?.iter().zip(others)
        {
            replicas.push(networks.with_list(values.put_into(networks.list.clone()).fork(device)));
        }
        // All replicas share any running statistics, which belong on the main device.
        statistics.put_into(networks.list.clone());
        Ok(replicas)
    }

    /// Deals `items` out to the devices, and sums what `work` makes of them on the main one.
    pub fn sum<M: AutodiffModule<B>, T: Send>(
        &self,
        networks: &Networks<M>,
        items: Vec<T>,
        work: impl Fn(&Networks<M>, Vec<T>, &B::Device) -> Result<ReplicaGradients<B>> + Sync,
    ) -> Result<ReplicaGradients<B>> {
        let Some(threads) = &self.threads else { return work(networks, items, self.main()) };
        let mut shards: Vec<_> =
            self.devices.iter().take(items.len()).map(|_| Vec::new()).collect();
        for (index, item) in items.into_iter().enumerate() {
            shards[index % self.devices.len()].push(item);
        }
        let replicas = self.replicate(networks, shards.len())?;
        let jobs: Vec<_> =
            replicas.into_iter().zip(shards).map(|job| Mutex::new(Some(job))).collect();

        // A thread that had not started could pick up its job while it helps another replica, and
        // then wait for that replica's phase to end.
        let started = Barrier::new(threads.current_num_threads());
        let parts = threads.broadcast(|thread| {
            started.wait();
            let job =
                jobs.get(thread.index())?.lock().unwrap_or_else(PoisonError::into_inner).take();
            let (replica, shard) = job?;
            let device = &self.devices[thread.index()];
            let run = AssertUnwindSafe(|| {
                faults::checked::<B, _>(device, || work(&replica, shard, device))
            });
            Some(catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))))
        });
        faults::check()?;
        let (mut total, main): (Option<ReplicaGradients<B>>, _) = (None, &self.devices[..1]);
        for (index, part) in parts.into_iter().flatten().enumerate() {
            let part = part.with_context(|| {
                format!("replica {index} failed, so training has stopped; any checkpoint is intact")
            })?;
            let Some(total) = &mut total else {
                total = Some(part);
                continue;
            };
            total.gradients.add(self.link.copy(&part.gradients, main)?.remove(0));
            total.terms = total.terms.clone() + self.link.send(part.terms, main)?.remove(0);
        }
        total.context("an update has no questions")
    }
}
