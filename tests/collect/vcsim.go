// Serves VMware's vCenter simulator on loopback, and prints its address.
//
// Unless -plain is given, it gains what a real vCenter has and the simulator lacks: pages of properties, the limit
// on a query's metrics, answers in CSV, and an account without privileges. Its usage is then a known pattern.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

var plain = flag.Bool("plain", false, "the simulator as VMware ships it")

func setting(key string, unset int) int {
	for _, each := range simulator.Map.OptionManager().Setting {
		if option := each.GetOptionValue(); option.Key == key {
			unset, _ = strconv.Atoi(option.Value.(string))
		}
	}
	return unset
}

type perfManager struct{ simulator.PerformanceManager }

// A sample of N minutes has 200+N MHz, 16 MiB consumed and 25% active.
func (m *perfManager) QueryPerf(ctx *simulator.Context, req *types.QueryPerf) soap.HasFault {
	if len(req.QuerySpec)*len(req.QuerySpec[0].MetricId) > setting("config.vpxd.stats.maxQueryMetrics", 256) {
		return &methods.QueryPerfBody{Fault_: simulator.Fault("vpxd.stats.maxQueryMetrics", &types.RestrictedByAdministrator{})}
	}
	answer := new(types.QueryPerfResponse)
	for _, spec := range req.QuerySpec {
		step := int64(spec.IntervalId)
		kept := map[int64]int64{300: 1, 1800: 7, 7200: 30, 86400: 365}[step] * 86400
		var info []string
		for end := spec.StartTime.Unix()/step*step + step; end <= spec.EndTime.Unix(); end += step {
			if end > time.Now().Unix()-kept {
				info = append(info, fmt.Sprint(step), time.Unix(end, 0).UTC().Format(time.RFC3339))
			}
		}
		metrics := &types.PerfEntityMetricCSV{SampleInfoCSV: strings.Join(info, ",")}
		metrics.Entity = spec.Entity
		for _, id := range spec.MetricId {
			value := map[int32]int64{6: 200 + step/60, 98: 16384, 24: 2500}[id.CounterId]
			series := types.PerfMetricSeriesCSV{Value: strings.TrimSuffix(strings.Repeat(fmt.Sprint(value, ","), len(info)/2), ",")}
			series.Id = id
			metrics.Value = append(metrics.Value, series)
		}
		answer.Returnval = append(answer.Returnval, metrics)
	}
	return &methods.QueryPerfBody{Res: answer}
}

type collector struct {
	simulator.PropertyCollector
	rest []types.ObjectContent
	size int
}

func (c *collector) page() (page types.RetrieveResult) {
	if len(c.rest) > c.size {
		page.Objects, c.rest, page.Token = c.rest[:c.size], c.rest[c.size:], "more"
	} else {
		page.Objects = c.rest
	}
	return
}

func (c *collector) RetrievePropertiesEx(ctx *simulator.Context, req *types.RetrievePropertiesEx) soap.HasFault {
	body := c.PropertyCollector.RetrievePropertiesEx(ctx, req).(*methods.RetrievePropertiesExBody)
	if body.Res != nil && req.Options.MaxObjects > 1 {
		c.rest, c.size = body.Res.Returnval.Objects, int(req.Options.MaxObjects)
		if len(c.rest) < c.size { // a server may send fewer than was asked, so small estates have pages too
			c.size = 10
		}
		*body.Res.Returnval = c.page()
	}
	return body
}

func (c *collector) ContinueRetrievePropertiesEx(req *types.ContinueRetrievePropertiesEx) soap.HasFault {
	return &methods.ContinueRetrievePropertiesExBody{Res: &types.ContinueRetrievePropertiesExResponse{Returnval: c.page()}}
}

type privileges struct {
	*simulator.AuthorizationManager
}

func (p *privileges) HasPrivilegeOnEntity(req *types.HasPrivilegeOnEntity) soap.HasFault {
	return &methods.HasPrivilegeOnEntityBody{Res: &types.HasPrivilegeOnEntityResponse{Returnval: []bool{setting("test.unprivileged", 0) == 0}}}
}

func main() {
	model := simulator.VPX()
	flag.IntVar(&model.Cluster, "clusters", 1, "")
	flag.IntVar(&model.ClusterHost, "hosts", 4, "in each cluster")
	flag.IntVar(&model.Machine, "vms", 8, "in each cluster, and on the host that stands alone")
	flag.IntVar(&model.Host, "alone", 1, "hosts in no cluster")
	flag.Parse()
	defer model.Remove()
	if err := model.Create(); err != nil {
		log.Fatal(err)
	}
	model.Service.TLS = new(tls.Config)
	model.Service.Listen = &url.URL{Host: "127.0.0.1:0", User: url.UserPassword("reader", "correct horse")}
	server := model.Service.NewServer()
	defer server.Close()
	if registry, content := simulator.Map, model.ServiceContent; !*plain {
		registry.Put(&perfManager{*registry.Get(*content.PerfManager).(*simulator.PerformanceManager)})
		paging := new(collector)
		paging.Self = content.PropertyCollector
		registry.Put(paging)
		registry.Put(&privileges{registry.Get(*content.AuthorizationManager).(*simulator.AuthorizationManager)})
	}
	fmt.Println(server.URL.Host)
	io.Copy(io.Discard, os.Stdin) // until the test closes it
}
