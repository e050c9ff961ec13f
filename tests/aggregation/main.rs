//! Pipelines through the proxy, compared with one plain `mongod`.

mod compare;
mod data;
mod differential;
mod generate;
mod groups;
mod joins;
mod large;
mod output;
mod pair;
mod replicated;
mod surface;
mod views;
