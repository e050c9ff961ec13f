//! Turns the stages that the shards don't run into steps, with as few trips to a `mongod` as can be.

use std::sync::Arc;

use shardgate_protocol::{Code, Error, Result};

use super::fields::is_name;
use super::{Join, Needs, Planner, Step, Unwind, reorder};
use crate::aggregate::query::Query;
use crate::aggregate::stage::Stage;

impl Planner<'_> {
    pub fn steps(&self, stages: &[Stage]) -> Result<Vec<Step>> {
        self.steps_after(Vec::new(), stages)
    }

    pub(super) fn steps_after(&self, mut steps: Vec<Step>, stages: &[Stage]) -> Result<Vec<Step>> {
        for stage in stages {
            match self.needs(stage)? {
                Needs::Nothing => add_self_contained(&mut steps, stage),
                needs => steps.push(self.reading(stage, needs)?),
            }
        }
        Ok(steps)
    }

    /// The step for a stage that reads other collections.
    fn reading(&self, stage: &Stage, needs: Needs) -> Result<Step> {
        let spec = stage.options();
        let mut inside = Query::inside(stage, self.db)?;
        if stage.name() == "$facet" {
            let facets = spec.iter().zip(inside).map(|(facet, query)| {
                if !is_name(facet.key()) || facet.value.as_array().is_none() {
                    return Err(Error::new(
                        Code(40170),
                        "each facet needs a plain name and an array of stages",
                    ));
                }
                Ok((facet.key().to_owned(), self.steps(&reorder(query.stages))?))
            });
            return facets.collect::<Result<_>>().map(Step::Facet);
        }
        let from = inside.remove(0);
        if stage.name() == "$unionWith" {
            return Ok(Step::Union(from));
        }
        let join = Join::parse(stage, from, self.is_collated());
        match needs {
            Needs::Shard(host) if !join.as_ref().is_ok_and(Join::is_batched) => {
                Ok(Step::Each { stages: vec![stage.document.clone()], host: Some(host) })
            }
            _ => Ok(Step::Join(join?.into())),
        }
    }
}

fn add_self_contained(steps: &mut Vec<Step>, stage: &Stage) {
    let document = stage.document.clone();
    match (steps.last_mut(), stage.window()) {
        (Some(Step::Whole { stages }), _) => stages.push(document),
        (Some(Step::Window(earlier)), Some(window)) => *earlier = earlier.then(window),
        (_, Some(window)) => steps.push(Step::Window(window)),
        (Some(Step::Join(join)), _) if join.unwind.is_none() && Unwind::of(stage, &join.output).is_some() => {
            Arc::make_mut(join).unwind = Unwind::of(stage, &join.output);
        }
        (Some(Step::Each { stages, .. }), _) if stage.role.is_per_document() => stages.push(document),
        _ if stage.role.is_per_document() => steps.push(Step::Each { stages: vec![document], host: None }),
        (Some(Step::Each { stages, host: None }), _) => {
            let stages = stages.drain(..).chain([document]).collect();
            steps.pop();
            steps.push(Step::Whole { stages });
        }
        _ => steps.push(Step::Whole { stages: vec![document] }),
    }
}
