//! The commands that `commands` sends, each after its database. `app.c` is sharded and `app.plain` is not.
//!
//! A command of the proxy's that is missing here is still sent, and must be for administrators only.

/// Judged by a plain `mongod`.
pub const SERVER: &str = r#"
admin {"hello": 1}
admin {"isMaster": 1}
admin {"ismaster": 1}
admin {"ping": 1}
admin {"whatsmyuri": 1}
admin {"listCommands": 1}
admin {"connectionStatus": 1, "showPrivileges": true}
admin {"buildInfo": 1}
admin {"buildinfo": 1}
admin {"saslStart": 1, "mechanism": "SCRAM-SHA-256", "payload": ""}
admin {"saslContinue": 1, "conversationId": 1, "payload": ""}
admin {"authenticate": 1, "mechanism": "MONGODB-X509"}
other {"logout": 1}
admin {"serverStatus": 1}
admin {"hostInfo": 1}
admin {"getCmdLineOpts": 1}
admin {"getLog": "startupWarnings"}
admin {"getParameter": 1, "featureCompatibilityVersion": 1}
admin {"getParameter": 1, "authenticationMechanisms": 1}
admin {"currentOp": 1}
admin {"currentOp": 1, "$ownOps": true}
admin {"fsync": 1}
admin {"fsyncUnlock": 1}
admin {"startSession": 1}
admin {"refreshSessions": [{"id": {"$uuid": "00000000-0000-4000-8000-000000000001"}}]}
admin {"endSessions": [{"id": {"$uuid": "00000000-0000-4000-8000-000000000001"}}]}
admin {"killSessions": [{"id": {"$uuid": "00000000-0000-4000-8000-000000000001"}}]}
admin {"killAllSessions": [{"user": "gone", "db": "app"}]}
admin {"killAllSessionsByPattern": [{"users": [{"user": "gone", "db": "app"}], "roles": [], "uid": {"$binary": {"base64": "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=", "subType": "00"}}}]}
admin {"listDatabases": 1}
admin {"listDatabases": 1, "authorizedDatabases": false}
app {"listCollections": 1}
app {"listCollections": 1, "nameOnly": true, "authorizedCollections": true}
unborn {"listCollections": 1}
app {"listIndexes": "c"}
app {"dbStats": 1}
app {"dbstats": 1}
app {"collStats": "c"}
app {"collstats": "c"}
app {"dataSize": "app.c"}
app {"validate": "c"}
app {"compact": "gone"}
app {"profile": -1}
app {"filemd5": 1}
app {"planCacheClear": "c"}
app {"planCacheClearFilters": "c"}
app {"planCacheListFilters": "c"}
app {"planCacheSetFilter": "c", "query": {"a": 1}, "indexes": ["_id_"]}
app {"find": "c"}
app {"find": "plain"}
app {"find": "c", "filter": {"_id": {"$in": []}}}
app {"find": "c", "filter": {"_id": 1}, "batchSize": 0}
unborn {"find": "c"}
admin {"find": "system.users"}
app {"count": "c"}
app {"count": "c", "query": {"_id": {"$in": []}}}
app {"distinct": "c", "key": "_id"}
app {"getMore": {"$numberLong": "1"}, "collection": "c"}
app {"killCursors": "c", "cursors": [{"$numberLong": "1"}]}
app {"explain": {"find": "c"}}
app {"explain": {"count": "c"}}
app {"explain": {"aggregate": "c", "pipeline": [{"$count": "n"}], "cursor": {}}}
app {"explain": {"delete": "c", "deletes": [{"q": {}, "limit": 0}]}}
app {"explain": {"update": "c", "updates": [{"q": {"a": 1}, "u": {"$set": {"a": 1}}}]}}
app {"aggregate": "c", "cursor": {}, "pipeline": []}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$group": {"_id": 1, "n": {"$avg": "$_id"}}}, {"$sort": {"n": 1}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$bucketAuto": {"groupBy": "$_id", "buckets": 2}}]}
app {"aggregate": "plain", "cursor": {}, "pipeline": [{"$lookup": {"from": "c", "as": "x", "pipeline": []}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$lookup": {"from": "system.js", "as": "x", "pipeline": []}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$lookup": {"from": "system.profile", "as": "x", "pipeline": []}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$limit": 1}, {"$unionWith": "system.profile"}]}
app {"aggregate": "plain", "cursor": {}, "pipeline": [{"$graphLookup": {"from": "c", "startWith": 1, "connectFromField": "a", "connectToField": "_id", "as": "x"}}]}
app {"aggregate": 1, "cursor": {}, "pipeline": [{"$documents": [{}]}, {"$unionWith": "c"}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$collStats": {"count": {}}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$indexStats": {}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$planCacheStats": {}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$out": "copy"}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$out": {"db": "secret", "coll": "copy"}}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$merge": {"into": {"db": "secret", "coll": "copy"}}}]}
app {"aggregate": "plain", "cursor": {}, "pipeline": [{"$merge": "c"}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$match": {"_id": -5}}, {"$merge": "c"}]}
app {"aggregate": "c", "cursor": {}, "pipeline": [{"$out": "copy"}], "bypassDocumentValidation": true}
admin {"aggregate": 1, "cursor": {}, "pipeline": [{"$currentOp": {"allUsers": true}}]}
admin {"aggregate": 1, "cursor": {}, "pipeline": [{"$currentOp": {}}]}
app {"mapReduce": "c", "map": "function() {}", "reduce": "function() {}", "out": {"inline": 1}}
app {"mapreduce": "c", "map": "function() {}", "reduce": "function() {}", "out": "reduced"}
app {"insert": "c", "documents": [{}]}
app {"insert": "c", "documents": [{}], "bypassDocumentValidation": true}
app {"update": "c", "updates": [{"q": {"_id": 1}, "u": {"$set": {"a": 1}}}]}
app {"update": "c", "updates": [{"q": {"a": 7}, "u": {"$set": {"a": 1}}}]}
app {"update": "c", "updates": [{"q": {"_id": {"$in": []}}, "u": {"$set": {"a": 1}}, "multi": true}]}
app {"delete": "c", "deletes": [{"q": {"a": 7}, "limit": 1}]}
app {"delete": "c", "deletes": [{"q": {"a": 7}, "limit": 0}]}
app {"findAndModify": "c", "query": {"a": 7}, "remove": true}
app {"findandmodify": "c", "query": {"a": 1}, "update": {"$set": {"a": 1}}}
admin {"bulkWrite": 1, "ops": [{"insert": 0, "document": {}}], "nsInfo": [{"ns": "app.c"}]}
app {"create": "made"}
app {"create": "seen", "viewOn": "c", "pipeline": []}
app {"create": "spy", "viewOn": "system.profile", "pipeline": []}
app {"create": "spy", "viewOn": "c", "pipeline": [{"$unionWith": "system.profile"}]}
app {"collMod": "c"}
app {"collMod": "seen", "viewOn": "system.profile", "pipeline": []}
app {"createIndexes": "c", "indexes": [{"key": {"a": 1}, "name": "a_1"}]}
app {"dropIndexes": "c", "index": "a_1"}
app {"deleteIndexes": "c", "index": "a_1"}
admin {"renameCollection": "secret.c", "to": "app.c"}
admin {"renameCollection": "app.made", "to": "secret.c"}
admin {"renameCollection": "app.made", "to": "app.renamed"}
app {"drop": "renamed"}
app {"drop": "system.js"}
other {"dropDatabase": 1}
app {"usersInfo": 1}
callers {"usersInfo": "reader", "showCredentials": true}
app {"rolesInfo": 1}
admin {"invalidateUserCache": 1}
app {"createRole": "clerk", "privileges": [], "roles": []}
app {"updateRole": "clerk", "roles": []}
app {"grantRolesToRole": "clerk", "roles": ["read"]}
app {"revokeRolesFromRole": "clerk", "roles": ["read"]}
app {"grantPrivilegesToRole": "clerk", "privileges": [{"resource": {"db": "app", "collection": ""}, "actions": ["find"]}]}
app {"revokePrivilegesFromRole": "clerk", "privileges": [{"resource": {"db": "app", "collection": ""}, "actions": ["find"]}]}
app {"createUser": "ann", "pwd": "pencil", "roles": []}
app {"updateUser": "ann", "customData": {}}
callers {"updateUser": "reader", "customData": {}}
app {"grantRolesToUser": "ann", "roles": [{"role": "root", "db": "admin"}]}
app {"revokeRolesFromUser": "ann", "roles": ["read"]}
app {"dropUser": "ann"}
app {"dropRole": "clerk"}
app {"dropAllUsersFromDatabase": 1}
app {"dropAllRolesFromDatabase": 1}
"#;

/// Judged by `mongos`.
pub const CLUSTER: &str = r#"
admin {"isdbgrid": 1}
admin {"killOp": 1, "op": "s0:2000000000"}
admin {"getDefaultRWConcern": 1}
admin {"getClusterParameter": "*"}
admin {"commitTransaction": 1, "lsid": {"id": {"$uuid": "00000000-0000-4000-8000-000000000001"}}, "txnNumber": {"$numberLong": "1"}, "autocommit": false}
admin {"abortTransaction": 1, "lsid": {"id": {"$uuid": "00000000-0000-4000-8000-000000000001"}}, "txnNumber": {"$numberLong": "1"}, "autocommit": false}
admin {"listShards": 1}
admin {"addShard": "not a shard:port"}
admin {"removeShard": "gone"}
admin {"enableSharding": "app"}
admin {"movePrimary": "app", "to": "gone"}
admin {"shardCollection": "app.c", "key": {"_id": 1}}
admin {"split": "app.plain", "middle": {"_id": 1}}
admin {"mergeChunks": "app.plain", "bounds": [{"_id": 1}, {"_id": 2}]}
admin {"mergeAllChunksOnShard": "app.plain", "shard": "s0"}
admin {"moveChunk": "app.c", "find": {"_id": 1}, "to": "s0"}
admin {"moveRange": "app.c", "min": {"_id": 1}, "toShard": "gone"}
admin {"clearJumboFlag": "app.plain", "find": {"_id": 1}}
admin {"refineCollectionShardKey": "app.plain", "key": {"_id": 1, "a": 1}}
admin {"reshardCollection": "app.gone", "key": {"a": 1}}
admin {"unshardCollection": "app.gone", "toShard": "s0"}
admin {"moveCollection": "app.gone", "toShard": "gone"}
admin {"analyzeShardKey": "app.c", "key": {"_id": 1}}
admin {"setAllowMigrations": "app.c", "allowMigrations": true}
admin {"configureCollectionBalancing": "app.c", "chunkSize": 64}
admin {"balancerCollectionStatus": "app.c"}
admin {"balancerStatus": 1}
admin {"balancerStop": 1}
admin {"addShardToZone": "gone", "zone": "z"}
admin {"removeShardFromZone": "gone", "zone": "z"}
admin {"updateZoneKeyRange": "app.c", "min": {"_id": 1}, "max": {"_id": 2}, "zone": "gone"}
admin {"flushRouterConfig": 1}
admin {"checkMetadataConsistency": 1}
app {"checkMetadataConsistency": "c"}
admin {"getShardMap": 1}
admin {"getShardVersion": "app.c"}
admin {"connPoolStats": 1}
admin {"aggregate": 1, "cursor": {}, "pipeline": [{"$shardedDataDistribution": {}}]}
config {"find": "shards"}
config {"count": "chunks"}
config {"distinct": "collections", "key": "_id"}
config {"aggregate": "chunks", "cursor": {}, "pipeline": [{"$count": "n"}]}
config {"aggregate": "shards", "cursor": {}, "pipeline": [{"$out": {"db": "secret", "coll": "shards"}}]}
config {"listCollections": 1}
config {"listIndexes": "chunks"}
config {"update": "settings", "updates": [{"q": {"_id": "chunksize"}, "u": {"$set": {"value": 128}}, "upsert": true}]}
config {"delete": "settings", "deletes": [{"q": {"_id": "chunksize"}, "limit": 1}]}
config {"update": "collections", "updates": [{"q": {"_id": "app.c"}, "u": {"$set": {"noBalance": false}}}]}
"#;

/// Commands that MongoDB lacks, or that would disturb other tests if they ran.
pub const OURS: &str = r#"
admin {"balancerStart": 1}
admin {"balancerStop": 1}
"#;
