package setting

import "github.com/headrace/headrace"

// Engine returns the settings that every engine has, besides its Tuning.
func Engine(config *headrace.Config) []Setting {
	devices := func(text string) ([]string, error) { return append(config.RDMADevices, List(text)...), nil }
	return []Setting{
		Choice(&config.Encrypt, "encrypt", "auto|always|never", "auto", "when to use TLS; auto encrypts TCP that leaves the host"),
		New(&config.RDMADevices, devices, "rdma-devices", "A,B", "", "the RDMA devices to use (default all usable ones)"),
		New(&config.Timeout, Timeout, "timeout", "TIME", headrace.DefaultTimeout.String(), "how long to go without progress"),
	}
}

// Transport returns the setting that requires a path.
func Transport(target *headrace.Transport) Setting {
	return Choice(target, "transport", "auto|rdma|shm|tcp", "auto", "require a path")
}
