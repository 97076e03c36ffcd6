//! A device that runs the scalar reference, so that the passes can be tested apart from any kernel.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gyre::{Device, DeviceInfo, DeviceKind, Error, Memory, Refusal, Signature, TensorDesc};
use gyre_graph::{BUFFER_ALIGNMENT, Buffer, Operand, Plan, Queue, Step};
use gyre_ops::reference;

pub struct Scalar {
    info: DeviceInfo,
    next_address: AtomicUsize,
    /// Those of the fused steps so far.
    pub signatures: Mutex<Vec<Signature>>,
}

impl Scalar {
    pub fn new() -> Self {
        let info = DeviceInfo {
            name: "SCALAR".into(),
            description: String::new(),
            kind: DeviceKind::Cpu,
            pci_id: None,
        };
        Self { info, next_address: AtomicUsize::new(BUFFER_ALIGNMENT), signatures: Mutex::default() }
    }
}

impl Device for Scalar {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn memory(&self) -> Result<Memory, Error> {
        Ok(Memory { free: usize::MAX, total: usize::MAX })
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        Ok(Arc::new(Planned(signature.clone())))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        let address =
            self.next_address.fetch_add((bytes + 1).next_multiple_of(BUFFER_ALIGNMENT), Ordering::Relaxed);
        Ok(Arc::new(Bytes { address, data: Mutex::new(vec![0; bytes]) }))
    }

    fn fuses(&self) -> bool {
        true
    }

    fn load(&self, steps: &[Step]) -> Result<(), Error> {
        self.signatures.lock().unwrap().extend(steps.iter().map(|step| step.plan().signature().clone()));
        Ok(())
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(Runner))
    }
}

struct Planned(Signature);

impl Plan for Planned {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn route(&self) -> String {
        "reference".into()
    }
}

struct Bytes {
    address: usize,
    data: Mutex<Vec<u8>>,
}

impl Buffer for Bytes {
    fn size(&self) -> usize {
        self.data.lock().unwrap().len()
    }

    fn address(&self) -> usize {
        self.address
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.data.lock().unwrap()[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error> {
        data.copy_from_slice(&self.data.lock().unwrap()[offset..][..data.len()]);
        Ok(())
    }

    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        self.write(offset, &vec![value; bytes])
    }
}

fn contents((at, desc): (&Operand, &TensorDesc)) -> Vec<u8> {
    let bytes: &Bytes = (&*at.buffer as &dyn Any).downcast_ref().unwrap();
    bytes.data.lock().unwrap()[at.offset..][..desc.span()].to_vec()
}

struct Runner;

impl Queue for Runner {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        for step in steps {
            let signature = step.plan().signature();
            let inputs: Vec<Vec<u8>> = step.inputs().iter().zip(signature.inputs()).map(contents).collect();
            let inputs: Vec<&[u8]> = inputs.iter().map(Vec::as_slice).collect();
            let mut results: Vec<Vec<u8>> =
                step.outputs().iter().zip(signature.outputs()).map(contents).collect();
            reference::run_all(
                signature,
                &inputs,
                &mut results.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
            );
            step.outputs()
                .iter()
                .zip(results)
                .try_for_each(|(at, bytes)| at.buffer.write(at.offset, &bytes))?;
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        self.run(steps).map(|()| Duration::ZERO)
    }
}
