package deploy_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
)

// nodes stand in for each kubelet and kube-proxy, which need a container engine.
// They run what the real scheduler gives them.
type nodes struct {
	*cluster
	// ctx ends, with the cause, as soon as a pod or the stand-in fails.
	ctx     context.Context
	fail    context.CancelCauseFunc
	running sync.WaitGroup
	// sent counts the bytes that have come out of a Service, which are a source's.
	sent atomic.Int64

	mu   sync.Mutex
	pods []*pod
}

func startNodes(t *testing.T, c *cluster) *nodes {
	n := &nodes{cluster: c}
	n.ctx, n.fail = context.WithCancelCause(t.Context())
	check(t, ip("", "route add local "+services+" dev lo"))
	n.running.Go(func() {
		for pause(n.ctx) {
			n.check(n.syncPods())
		}
	})
	t.Cleanup(func() {
		n.running.Wait()
		if err := context.Cause(n.ctx); err != context.Canceled { //nolint:errorlint // a failure may wrap it
			t.Error(err)
		}
		for _, p := range n.pods {
			if t.Failed() {
				t.Logf("%s on %s:\n%s", p.Metadata.Name, p.Spec.NodeName, tail(p.log()))
			}
		}
	})
	return n
}

func (n *nodes) check(err error) {
	if err != nil {
		n.fail(err)
	}
}

func (n *nodes) add(t *testing.T, name, pool string) {
	t.Helper()
	room := object{"cpu": "8", "memory": "8Gi", "pods": "32"}
	n.must(t, "POST", "/api/v1/nodes", object{
		"metadata": object{"name": name, "labels": object{"pool": pool}},
		"status":   object{"capacity": room, "allocatable": room, "conditions": []object{{"type": "Ready", "status": "True"}}},
	}, nil)
}

// cordon leaves the next pod that needs a node without it.
func (n *nodes) cordon(t *testing.T, name string, cordoned bool) {
	t.Helper()
	n.must(t, "PATCH", "/api/v1/nodes/"+name, object{"spec": object{"unschedulable": cordoned}}, nil)
}

// onNode returns where a node's path really is.
func onNode(node, path string) string { return scratch + "/nodes/" + node + path }

// onNFS does the same for a path that all nodes share.
func onNFS(path string) string { return scratch + "/nfs" + path }

// syncPods starts the pods that have been given a node, and stops those that have been deleted.
func (n *nodes) syncPods() error {
	var list struct{ Items []*pod }
	if err := n.call(n.ctx, "GET", "/api/v1/pods?fieldSelector=spec.nodeName!=", nil, &list); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, listed := range list.Items {
		i := slices.IndexFunc(n.pods, func(p *pod) bool { return p.Metadata.UID == listed.Metadata.UID })
		if i < 0 {
			i, n.pods = len(n.pods), append(n.pods, listed)
			listed.nodes = n
			listed.alive, listed.stop = context.WithCancel(n.ctx)
			n.running.Go(func() {
				if err := listed.run(); err != nil {
					n.fail(fmt.Errorf("pod %s: %w", listed.Metadata.Name, err))
				}
			})
		}
		if listed.Metadata.DeletionTimestamp != "" {
			n.pods[i].stop()
		}
	}
	return nil
}

// await returns the live pods that are chosen, once there are count of them.
func (n *nodes) await(t *testing.T, what string, count int, chosen func(*pod) bool) (found []*pod) {
	t.Helper()
	until(n.ctx, t, what, func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		found = slices.DeleteFunc(slices.Clone(n.pods), func(p *pod) bool { return p.alive.Err() != nil || !chosen(p) })
		return len(found) == count
	})
	return found
}

type service struct {
	Metadata metadata
	Spec     struct {
		ClusterIP string
		Ports     []struct{ Port int }
	}
}

// proxy forwards a Service to its ready endpoint. Like some real proxies, it hides the client's address.
func (n *nodes) proxy(t *testing.T, namespace, name string) {
	t.Helper()
	var s service
	n.must(t, "GET", in(namespace, "services/"+name), nil, &s)
	listener, err := net.Listen("tcp", net.JoinHostPort(s.Spec.ClusterIP, strconv.Itoa(s.Spec.Ports[0].Port)))
	check(t, err)
	context.AfterFunc(n.ctx, func() { listener.Close() })
	n.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			n.running.Go(func() { n.forward(client, s) })
		}
	})
}

func (n *nodes) forward(client net.Conn, s service) {
	defer client.Close()
	address, err := n.endpoint(s.Metadata.Namespace, s.Metadata.Name)
	if n.check(err); address == "" {
		return
	}
	server, err := new(net.Dialer).DialContext(n.ctx, "tcp", address)
	if err != nil {
		return // the pod has not started yet, or has ended
	}
	defer context.AfterFunc(n.ctx, func() { server.Close() })()
	n.running.Go(func() {
		_, _ = io.Copy(server, client) // either end may leave at any time
		server.Close()
	})
	_, _ = io.Copy(counting{client, &n.sent}, server)
}

// endpoint returns where the real controller says that a Service leads, or "".
func (n *nodes) endpoint(namespace, name string) (string, error) {
	var list struct {
		Items []struct {
			Ports     []struct{ Port int }
			Endpoints []struct {
				Addresses  []string
				Conditions struct{ Ready bool }
			}
		}
	}
	err := n.call(n.ctx, "GET", "/apis/discovery.k8s.io/v1/namespaces/"+namespace+"/endpointslices?labelSelector=kubernetes.io/service-name="+name, nil, &list)
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			if endpoint.Conditions.Ready {
				return net.JoinHostPort(endpoint.Addresses[0], strconv.Itoa(slice.Ports[0].Port)), nil
			}
		}
	}
	return "", err
}

type counting struct {
	io.Writer
	total *atomic.Int64
}

func (c counting) Write(p []byte) (int, error) {
	c.total.Add(int64(len(p)))
	return c.Writer.Write(p)
}
