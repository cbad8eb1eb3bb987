package controller

// MetricsServer lets a test try the guard without listening beyond loopback.
var MetricsServer = metricsServer

var CacheOptions = cacheOptions
